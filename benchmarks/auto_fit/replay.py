"""From recorded runs to labelled features, through the code that `auto` itself runs."""

from collections import Counter
from collections.abc import Iterator
from random import Random
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import Changes, ClientUpdate, Layout, Memory
from fedsafe_plugins.defenses.auto.classifier import find_classifier
from fedsafe_plugins.defenses.auto.features import measure_features
from fedsafe_plugins.defenses.auto.layers import LayerChanges
from fedsafe_plugins.defenses.auto.measurements import Measurements

KINDS = ("untargeted", "label", "backdoor")
HONEST, UNLABELLED = -1, -2
# What one honest client may be made to do, and its label then. Size alone must never accuse,
# and no client may be blamed for another's copy or junk.
TAMPERINGS = {
    "scale": HONEST,
    "copy": UNLABELLED,
    "noise": UNLABELLED,
    "still": UNLABELLED,
    "echo": UNLABELLED,
    "mirror": 0,
    "negate": 0,
    "shrink": 0,
}


def replay(run: dict[str, Any], seed: int) -> dict[str, Any]:
    """One row for each reply of a run: its features, its label, and where it comes from."""
    random, memory, rows = Random(f"replay {seed}"), Memory(), []
    torch.manual_seed(seed)
    first = run["rounds"][0]
    # Some runs stand in for models whose last layer isn't known.
    headless = random.random() < 0.1
    head = None if headless else find_classifier(Layout(first["state"]))
    honest = sorted({x for each in run["rounds"] for x, bad in each["poisoned"].items() if not bad})
    culprit = random.choice(honest) if honest and random.random() < 0.4 else None
    how = random.choice([*TAMPERINGS, "scale", "scale", "scale", "negate"])
    start = random.choice([1, random.randint(1, len(run["rounds"]))])
    when = range(start, start + random.choice([1, 3, 100]))
    factor = random.choice([0.3, 1, 1, 3, 10]) if how != "scale" else random.choice([2, 3, 5, 30])
    admitted: Counter[str] = Counter()
    weights = Layout(first["state"]).flatten(first["state"])
    for each in run["rounds"]:
        layout, ids = Layout(each["state"]), each["ids"]
        before, weights = weights, layout.flatten(each["state"])
        changes = each["directions"].float() * each["lengths"]
        labels = {
            x: KINDS.index(run["kind"]) if bad else HONEST for x, bad in each["poisoned"].items()
        }
        if labels.get(culprit) == HONEST and each["number"] in when:
            i, victims = (
                ids.index(culprit),
                [j for j, x in enumerate(ids) if labels.get(x) == HONEST],
            )
            victim = changes[random.choice(victims)]
            changes[i] = _tamper(how, factor, changes[i], victim, weights, weights - before)
            labels[culprit] = TAMPERINGS[how]
        view = Changes(layout, list(_updates(layout, each, weights + changes)))
        round = Measurements(view, LayerChanges(view, head), head, memory)
        for id_, features in zip(ids, measure_features(round), strict=True):
            label = labels.get(id_, UNLABELLED)
            rows.append((features, label, each["number"], int(id_), admitted[id_]))
            admitted[id_] += label >= 0 and id_ not in each["excluded"] and id_ != culprit
    features, *columns = zip(*rows, strict=True)
    named = zip(("label", "round", "client", "admitted"), map(torch.tensor, columns), strict=True)
    return {"features": torch.stack(features).half(), "data_set": run["data_set"], **dict(named)}


def _tamper(
    how: str, factor: float, own: Tensor, victim: Tensor, weights: Tensor, step: Tensor
) -> Tensor:
    noise = torch.randn_like(own) / len(own) ** 0.5
    return {
        "scale": factor * own,
        "copy": victim,
        "noise": factor * own.norm() * noise,
        "still": 0.02 * factor * (factor > 1) * own.norm() * noise,
        "echo": step + step.norm() * noise * (factor > 1),
        "mirror": -factor * victim,
        "negate": -factor * own,
        "shrink": -min(factor, 1) * weights + (factor > 1) * weights.norm() * noise,
    }[how]


def _updates(layout: Layout, recorded: dict[str, Any], sent: Tensor) -> Iterator[ClientUpdate]:
    for id_, count, row, evidence in zip(
        recorded["ids"], recorded["counts"], sent, recorded["evidence"], strict=True
    ):
        yield ClientUpdate(id_, recorded["state"] | layout.unflatten(row), count, evidence)
