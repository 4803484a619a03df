"""One script for the server and the silos of a FedML run. The last silo is poisoned."""

import fedml
import torch
from sklearn.datasets import load_digits

import fedsafe_fedml


def load_data(silos):
    """scikit-learn's digits, split evenly, in the list that FedML expects."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    test, train = torch.randperm(len(labels)).split([397, 1400])
    counts, batches = {}, {}
    for silo, shard in enumerate(train.tensor_split(silos)):
        x, y = images[shard], labels[shard]
        if silo == silos - 1:
            y = 9 - y
        counts[silo], batches[silo] = len(y), list(zip(x.split(20), y.split(20), strict=True))
    held_out = [(images[test], labels[test])]
    local_tests = dict.fromkeys(batches, held_out)
    return [len(train), len(test), None, held_out, counts, batches, local_tests, 10]


if __name__ == "__main__":
    # FedML calls its vendor at start-up even with tracking off. This keeps the run local.
    fedml.core.mlops.fetch_config = lambda *args: None
    args = fedml.init(check_env=False, should_init_logs=False)
    dataset = load_data(args.client_num_in_total)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))

    # The server judges with this config. A silo ignores it, and records what the server asks for.
    with fedsafe_fedml.install("fedrace"):
        fedml.FedMLRunner(args, fedml.device.get_device(args), dataset, model).run()

    if args.role == "server":
        [(x, y)] = dataset[3]
        print(f"accuracy: {(model(x).argmax(dim=1) == y).float().mean():.3f}")
