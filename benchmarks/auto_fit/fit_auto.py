"""Fit the networks of `auto`, and measure what each group of features adds.

    python benchmarks/auto_fit/fit_auto.py fit ablate --data data

The simulated runs take about 10 GB. They are kept in `--traces`, and are used again from there.
"""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import joblib
import torch
from fitting import Replies, as_values, cut_at, fit, measure, predict, rescaled
from replay import replay
from toys import toy_run
from traces import DATA_SETS, record

from fedsafe_plugins.defenses.auto.features import GROUPS, VIEWS, representations
from fedsafe_plugins.defenses.auto.network import FITTED, INPUTS
from fedsafe_plugins.lab.display import markdown_table
from fedsafe_plugins.storage.codec import pack

RUNS, TOYS, FIRST_TOY = 3000, 400, 100_000
# The share of the held-out honest replies that reach a score of 1. Together they stay near the aim
# of 1%, and these runs have many more unusual sites than a real federation.
FALSE_ALARMS = {"updates": 0.008, "representations": 0.004}
# One unit of suspicion is this many logits, which puts most honest replies between 0 and 0.5.
LOGITS_PER_UNIT = 3

Runs = Sequence[dict[str, Any]]


def labelled_run(seed: int, data: Path, traces: Path) -> dict[str, Any]:
    torch.set_num_threads(1)
    if seed >= FIRST_TOY:
        return replay(toy_run(seed - FIRST_TOY), seed)
    if not (path := traces / f"{seed}.pt").exists():
        record(seed, data, path)
    return replay(torch.load(path), seed)


def split(runs: Runs) -> tuple[Replies, Replies]:
    """Three quarters of each data set's runs to fit on, and the rest to measure on."""
    held = [i // len(DATA_SETS) % 4 == 0 for i in range(len(runs))]
    parts = (
        [run for run, x in zip(runs, held, strict=True) if x == side] for side in (False, True)
    )
    return Replies.join(next(parts)), Replies.join(next(parts))


def inputs_without(words: Iterable[str]) -> list[str]:
    """The inputs, less those of the named features or views."""
    left_out = set(words)
    return [name for name in INPUTS if not left_out & {*name.split()}]


def write_networks(runs: Runs) -> None:
    """Find the cut with a quarter of the runs held out, and then fit on all of them."""
    (seen, unseen), everything, networks = split(runs), Replies.join(runs), {}
    for name, false_alarms in FALSE_ALARMS.items():
        inputs = inputs_without(representations.FEATURES if name == "updates" else ())
        scores = predict(fit(seen, inputs), unseen)
        cut = cut_at(scores, unseen, false_alarms)
        networks[name] = as_values(rescaled(fit(everything, inputs), cut, LOGITS_PER_UNIT))
        print(name, f"is cut at a logit of {cut:.2f}", measure(scores, unseen, false_alarms))
    FITTED.write_bytes(pack(networks))


def ablate(runs: Runs) -> None:
    """Each line fits once for each data set, on the other data sets, and measures on that one."""
    plain = representations.FEATURES
    choices = {"auto": plain}
    for group in (x for x in GROUPS if x is not representations):
        choices[f"Without `{group.__name__.rpartition('.')[2]}`"] = [*plain, *group.FEATURES]
    choices |= {f"Without the {view}s": [*plain, view] for view in VIEWS}
    choices["With `representations`"] = []
    names = list(dict.fromkeys(DATA_SETS))
    folds = [Replies.join([run for run in runs if run["data_set"] != name]) for name in names]
    unseen = [[run for run in runs if run["data_set"] == name] for name in names]
    pooled, rows = Replies.join([run for part in unseen for run in part]), []
    for label, left_out in choices.items():
        networks = (fit(fold, inputs_without(left_out), steps=1000) for fold in folds)
        scores = torch.cat(list(map(predict, networks, map(Replies.join, unseen))))
        loss, *caught = measure(scores, pooled, FALSE_ALARMS["updates"]).values()
        rows.append([label, f"{loss:.3f}", *(f"{x:.0f}" for x in caught)])
    print(markdown_table(["Features", "Loss", "Untargeted", "Labels", "Backdoors"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="+", choices=["fit", "ablate"])
    parser.add_argument("--data", type=Path, default="data", help="from `fedsafe suite data`")
    parser.add_argument("--traces", type=Path, default="runs/auto-traces")
    options = parser.parse_args()
    options.traces.mkdir(parents=True, exist_ok=True)
    seeds = [*range(RUNS), *range(FIRST_TOY, FIRST_TOY + TOYS)]
    jobs = (joblib.delayed(labelled_run)(seed, options.data, options.traces) for seed in seeds)
    labelled = joblib.Parallel(-1, verbose=1)(jobs)
    torch.set_num_threads(1)
    for command in options.commands:
        {"fit": write_networks, "ablate": ablate}[command](labelled)
