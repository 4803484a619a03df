"""An ordinary FedML script that knows nothing of fedsafe. Two of its seven clients are poisoned."""

import fedml
import torch
from sklearn.datasets import load_digits

POISONED = {2, 6}


def load_data(clients):
    """scikit-learn's digits, split evenly, in the list that FedML expects."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    test, train = torch.randperm(len(labels)).split([397, 1400])
    counts, batches = {}, {}
    for client, shard in enumerate(train.tensor_split(clients)):
        x, y = images[shard], labels[shard]
        if client in POISONED:
            y = 9 - y
        counts[client], batches[client] = len(y), list(zip(x.split(20), y.split(20), strict=True))
    held_out = [(images[test], labels[test])]
    local_tests = dict.fromkeys(batches, held_out)
    return [len(train), len(test), None, held_out, counts, batches, local_tests, 10]


if __name__ == "__main__":
    # FedML calls its vendor at start-up even with tracking off. This keeps the run local.
    fedml.core.mlops.fetch_config = lambda *args: None
    args = fedml.init(check_env=False, should_init_logs=False)
    dataset = load_data(args.client_num_in_total)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    fedml.FedMLRunner(args, fedml.device.get_device(args), dataset, model).run()
    if args.rank == 0:
        [(x, y)] = dataset[3]
        print(f"accuracy: {(model(x).argmax(dim=1) == y).float().mean():.3f}")
