"""FedRACE's Tables 2 and 3: what HStat-Net does for class separation and for new clients.

python benchmarks/hstat_tables.py FEATURES.npz PIXELS.npz
"""

import argparse
import copy
import itertools
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import mutual_info_score

from fedsafe_plugins import Guard
from fedsafe_plugins.audit.log import silenced
from fedsafe_plugins.defenses.fedrace import HStatNet, fit_task_net
from fedsafe_plugins.lab.federation import Federation
from fedsafe_plugins.lab.setting import Setting
from fedsafe_plugins.lab.simulation import simulate
from fedsafe_plugins.lab.sites import deal
from fedsafe_plugins.lab.tasks import load_task

NEW_CLIENTS, BINS = 10, 10


def separation(x, labels):
    """Fisher's criterion, and the mean mutual information of a feature with the class, in nats."""
    means = torch.stack([x[labels == c].mean(dim=0) for c in labels.unique()])[labels]
    fisher = (means - x.mean(dim=0)).square().sum() / (x - means).square().sum()
    bins = x.argsort(dim=0).argsort(dim=0) * BINS // len(x)
    return float(fisher), statistics.fmean(mutual_info_score(labels, f) for f in bins.T[:256])


def new_clients(start, task, alpha, seed, fresh):
    """Mean accuracy of clients that fit the task net for one epoch, on their own mix of classes."""
    (inputs, labels), (test_inputs, test_labels) = task.train, task.test
    accuracies = []
    for shard in deal(task, Setting(alpha=alpha), seed + 1000).clients[:NEW_CLIENTS]:
        model = copy.deepcopy(start)
        if fresh:
            model.task.reset_parameters()
        fit_task_net(model, [(inputs[shard], labels[shard])])
        with torch.no_grad():
            right = model(test_inputs).argmax(dim=1) == test_labels
        mix = labels[shard].bincount(minlength=task.classes)[test_labels]
        accuracies.append(100 * float((right * mix).sum() / mix.sum()))
    return statistics.fmean(accuracies)


@silenced()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features")
    parser.add_argument("pixels")
    arguments = parser.parse_args()
    setting = Setting(data=arguments.features, attackers=0)
    task, figures = load_task(setting.source, Path.cwd()), defaultdict(list)
    with np.load(arguments.pixels) as raw:
        chosen, pixels = raw["train_index"], torch.tensor(raw["train_x"]).flatten(1).float()
    for seed in (21, 22, 23):
        torch.manual_seed(seed)
        federation = Federation(setting, task, seed)
        last = list(simulate(federation, Guard.from_config([]), None))[-1].outcome
        trained = federation.load(last.state)
        features, labels = (part[chosen] for part in task.train)
        refined = trained.statistical(features).detach()
        for name, x in {"raw": pixels, "encoder": features, "HStat-Net": refined}.items():
            for measure, value in zip(("Fisher", "MI"), separation(x, labels), strict=True):
                figures[f"{measure}, {name}"].append(value)
        width = features.shape[1]
        plain = HStatNet(None, task.classes, features=width, dim=width)
        plain.statistical = torch.nn.Linear(width, width, bias=False)
        torch.nn.init.eye_(plain.statistical.weight)
        starts = {"encoder, fresh": plain, "HStat-Net, fresh": trained, "HStat-Net": trained}
        for alpha, (name, model) in itertools.product((0.1, 0.5, 0.9), starts.items()):
            accuracy = new_clients(model, task, alpha, seed, fresh=name.endswith("fresh"))
            figures[f"alpha {alpha}, {name}"].append(accuracy)
    for name, values in figures.items():
        print(f"{name:30}{statistics.fmean(values):8.3f} ± {statistics.stdev(values):.3f}")


if __name__ == "__main__":
    main()
