"""Splitting a model into the groups of layers that are measured separately."""

from itertools import groupby

from fedsafe_hooks import Layout
from fedsafe_plugins.models.classifier.head import Head
from fedsafe_plugins.models.state import running_statistics

MOST_GROUPS = 8
STATISTICS = "the running statistics"


def group_layers(layout: Layout, head: Head | None) -> dict[str, list[str]]:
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
