"""The hardened rule's one pass over a round, a group of layers at a time."""

from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from fedsafe_hooks import Changes, Layout
from fedsafe_plugins.kernels import inner_products, on_one_core
from fedsafe_plugins.models.classifier.head import Head
from fedsafe_plugins.models.state import running_statistics

MOST_GROUPS = 8
STATISTICS = "the running statistics"
SKETCH_VALUES = 1024


@dataclass(frozen=True, eq=False)
class Survey:
    """What the signals for any model are made from."""

    names: list[str]
    sizes: Tensor
    """[groups]: how many values each holds."""
    gram: Tensor
    """[groups, n, n]"""
    radial: Tensor
    """[groups, n]: each change's part along the weights."""
    sketches: Tensor
    """[n, a few]: some values of each change."""


def survey(changes: Changes, head: Head | None) -> Survey:
    """Read every change once, which also gives `changes.norms`."""
    groups = _group_layers(changes.layout, head)
    # Odd, so that it doesn't keep hitting the same column of a matrix.
    stride = changes.layout.size // SKETCH_VALUES | 1
    parts = [changes.only(keys) for keys in groups.values()]
    grams, radials, sketches = zip(*(_read(part, stride) for part in parts), strict=True)
    if "norms" not in vars(changes):
        changes.norms = sum(grams[1:], grams[0]).diagonal().sqrt()
    sizes = torch.tensor([part.layout.size for part in parts])
    return Survey(
        list(groups), sizes, torch.stack(grams), torch.stack(radials), torch.cat(sketches, 1)
    )


def _read(changes: Changes, stride: int) -> tuple[Tensor, Tensor, Tensor]:
    weights, samples = changes.layout.flatten(changes.layout.global_state).detach(), []

    def products(columns: slice, block: Tensor) -> Tensor:
        samples.append(block[:, -columns.start % stride :: stride].clone())
        with on_one_core(block):
            return torch.cat([inner_products(block, block), (block @ weights[columns])[:, None]], 1)

    total = changes.total(products)
    radial = (total[:, -1] / float(weights.norm())).nan_to_num(0, 0, 0)
    return total[:, :-1], radial, torch.cat(samples, dim=1).float().cpu()


def _group_layers(layout: Layout, head: Head | None) -> dict[str, list[str]]:
    """Keys by a name for the group: runs of layers, running statistics, and the last layer."""
    last = [key for key in layout.keys if key in (head.weight, head.bias)] if head else []
    statistics = [key for key in running_statistics(layout.global_state) if key in layout.columns]
    layers: list[list[str]] = []
    apart = {*statistics, *last}
    for key, size in zip(layout.keys, layout.sizes, strict=True):
        if size and key not in apart:
            # A vector is too small to have a direction of its own, so it joins the matrix before.
            if not layers or layout.global_state[key].dim() > 1:
                layers.append([])
            layers[-1].append(key)
    groups = {}
    for _, run in groupby(enumerate(layers), lambda pair: pair[0] * MOST_GROUPS // len(layers)):
        members = [layer for _, layer in run]
        ends = [
            f"layer {layer[0].removesuffix('.weight')!r}" for layer in (members[0], members[-1])
        ]
        groups[" to ".join(dict.fromkeys(ends))] = [key for layer in members for key in layer]
    extra = {STATISTICS: statistics, "the last layer": last}
    return groups | {name: members for name, members in extra.items() if members}
