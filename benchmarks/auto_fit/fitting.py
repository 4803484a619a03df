"""Fitting a network to labelled features, and measuring it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from replay import HONEST, KINDS, UNLABELLED
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from fedsafe_plugins.defenses.auto.network import INPUTS, Network

# A false alarm costs this many times as much as a miss, so the fit attends to the honest tail.
FALSE_ALARM_COST = 8
# Wider or deeper networks did no better on held-out runs.
WIDTH, STEPS, WEIGHT_DECAY, NOISE = 96, 8000, 0.15, 0.35


@dataclass(frozen=True)
class Replies:
    """Labelled replies, one per row."""

    features: Tensor
    label: Tensor
    weight: Tensor
    """A run's honest replies weigh 1 together, and so do its poisoned ones."""
    run: Tensor
    round: Tensor
    admitted: Tensor
    """How many of this client's poisoned replies had got into the model before."""

    @classmethod
    def join(cls, runs: Sequence[dict[str, Any]]) -> "Replies":
        parts = []
        for i, run in enumerate(runs):
            label = run["label"]
            # The first poisoned replies matter most: once they are in, the rest add little.
            bad = (label >= 0) / (1 + run["admitted"]) / run["round"].sqrt()
            weight = (label == HONEST) / (label == HONEST).sum().clamp(min=1)
            weight += bad / bad.sum().clamp(min=0.5)
            columns = run | {"weight": weight, "run": torch.full_like(label, i)}
            parts.append([columns[field.name][label != UNLABELLED] for field in fields(cls)])
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def fit(replies: Replies, inputs: Sequence[str], steps: int = STEPS) -> Network:
    """A network whose scores are logits."""
    torch.manual_seed(0)
    columns = torch.tensor([INPUTS.index(name) for name in inputs])
    sample = (
        replies.features[replies.weight.multinomial(50_000, True)].flatten(1)[:, columns].float()
    )
    centre = sample.nanmean(dim=0).nan_to_num(0)
    scale = (sample - centre).square().nanmean(dim=0).sqrt().nan_to_num(1).clamp(min=0.01)
    layers = torch.nn.Linear(len(inputs), WIDTH), torch.nn.Linear(WIDTH, len(KINDS))
    network = Network(columns, centre, scale, *(x for y in layers for x in y.parameters()))
    groups = [
        {"params": [layer.weight for layer in layers], "weight_decay": WEIGHT_DECAY},
        {"params": [layer.bias for layer in layers], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for batch in replies.weight.multinomial(512 * steps, True).view(steps, -1):
        x, label = network.standardise(replies.features[batch].float()), replies.label[batch]
        # Noise keeps it from leaning on fine details of the tasks that it is fitted on.
        scores = network.scores(x + NOISE * torch.randn_like(x))
        # Naming the kind of harm matters less than finding it.
        naming = cross_entropy(scores, label, ignore_index=HONEST, reduction="none")
        optimizer.zero_grad()
        (losses(scores, label) + 0.2 * naming).mean().backward()
        optimizer.step()
        schedule.step()
    return Network(*(getattr(network, field.name).detach() for field in fields(network)))


def losses(scores: Tensor, label: Tensor) -> Tensor:
    """[replies]: the logistic loss of the highest score."""
    highest = scores.amax(dim=1)
    return torch.where(label == HONEST, FALSE_ALARM_COST * softplus(highest), softplus(-highest))


def predict(network: Network, replies: Replies) -> Tensor:
    """[replies, harms]."""
    parts = replies.features.split(20_000)
    return torch.cat([network.scores(network.standardise(x.float())) for x in parts])


def cut_at(scores: Tensor, replies: Replies, false_alarms: float) -> float:
    """The score that this share of honest replies reaches."""
    honest = replies.label == HONEST
    ranked, order = scores[honest].amax(dim=1).sort(descending=True)
    shares = replies.weight[honest][order].cumsum(dim=0) / replies.weight[honest].sum()
    return float(ranked[(shares < false_alarms).sum()])


def measure(scores: Tensor, replies: Replies, false_alarms: float) -> dict[str, float]:
    """The mean loss, and the percentage of each kind of poisoned reply that is caught."""
    flagged = scores.amax(dim=1) >= cut_at(scores, replies, false_alarms)
    figures = {"loss": float(losses(scores, replies.label) @ replies.weight / replies.weight.sum())}
    for i, kind in enumerate(KINDS):
        weight = replies.weight * (replies.label == i)
        figures[kind] = 100 * float(weight[flagged].sum() / weight.sum())
    return figures


def rescaled(network: Network, cut: float, logits_per_unit: float) -> Network:
    """The same network, with a score of 1 at the logit `cut`."""
    bias = 1 + (network.output_bias - cut) / logits_per_unit
    return replace(network, output=network.output / logits_per_unit, output_bias=bias)


def as_values(network: Network) -> dict[str, Any]:
    """What `load_network` reads. Half precision keeps the file small."""
    arrays = {field.name: getattr(network, field.name) for field in fields(network)}
    inputs = [INPUTS[column] for column in arrays.pop("columns").tolist()]
    return {"inputs": inputs} | {key: array.half() for key, array in arrays.items()}
