"""What FedRACE's two rules cost.

python benchmarks/fedrace_round.py
"""

import logging
import statistics
import time
from functools import partial

import torch

from fedsafe_plugins import ClientUpdate, Guard
from fedsafe_plugins.defenses.fedrace import HStatNet, paper_rule

CLIENTS, CLASSES, DIM = 16, 100, 256


def milliseconds(jobs, repeats=40):
    """Median times, with the jobs taking turns so that noise hits them alike."""
    times = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            times[name].append(1e3 * (time.perf_counter() - started))
    return {name: statistics.median(values) for name, values in times.items()}


def report(title, times):
    base = next(iter(times.values()))
    print(title)
    for name, value in times.items():
        print(f"  {name:26}{value:7.1f} ms {value / base:6.2f}x")


def paper_detection():
    weights, representations = torch.randn(2, CLIENTS, CLASSES, DIM) / 4
    biases, has_class = torch.randn(CLIENTS, CLASSES), torch.rand(CLIENTS, CLASSES) < 0.8
    views = torch.randn(CLIENTS // 2 * CLASSES, DIM)

    def detect():
        subsets = paper_rule.draw_subsets(CLIENTS, torch.Generator())
        evidence = representations, has_class
        residuals = paper_rule.residuals_by_subset((weights, biases), evidence, subsets)
        return (residuals > paper_rule.theorem_one_cut(residuals)).sum(dim=0)

    jobs = {"the matrix product": lambda: weights.flatten(0, 1) @ views.T, "detection": detect}
    report(f"rule: paper, {CLIENTS} clients, {CLASSES} classes, d = {DIM}", milliseconds(jobs))


def whole_rounds():
    state = HStatNet(None, CLASSES, features=3806, dim=DIM).state_dict()
    evidence = {
        "fedrace.representations": torch.randn(CLASSES, DIM),
        "fedrace.counts": torch.ones(CLASSES),
    }
    states = [{k: v + 0.01 * torch.randn_like(v) for k, v in state.items()} for _ in range(CLIENTS)]

    def one_round(guard, evidence):
        replies = [ClientUpdate(str(i), sent, 100, evidence) for i, sent in enumerate(states)]
        return guard.run_round(state, replies).state

    jobs = {
        "screening only": partial(one_round, Guard.from_config([]), {}),
        "auto": partial(one_round, Guard.from_config("auto"), {}),
        "fedrace, with evidence": partial(one_round, Guard.from_config("fedrace"), evidence),
    }
    size = sum(tensor.numel() for tensor in state.values())
    report(f"whole rounds, {CLIENTS} clients, {size:,} values", milliseconds(jobs))


if __name__ == "__main__":
    logging.getLogger("fedsafe").setLevel(logging.ERROR)
    torch.manual_seed(0)
    paper_detection()
    whole_rounds()
