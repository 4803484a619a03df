"""A client's change is unusually close to another client's, as those of accomplices are."""

import torch

from fedsafe_plugins.defenses.auto.measurements.layers import COPY_COSINE
from fedsafe_plugins.defenses.auto.signals import Measurements, Signal


def measure(round: Measurements) -> Signal:
    layers, ids = round.layers, round.changes.ids
    cosine, nearest = (layers.cosines - 2 * torch.eye(len(ids))).max(dim=2)
    return Signal(
        layers.if_comparable(cosine.clamp(-COPY_COSINE, 1 - 1e-6).atanh()),
        least_spread=layers.chance.clamp(min=0.015),
        relative_spread=0.2,
        describe=lambda i, g: (
            f"changes {layers.names[g]} like client {ids[int(nearest[g, i])]!r} "
            f"(cosine {cosine[g, i]:.2f})"
        ),
    )
