"""A client's change is unusually close to another client's, as those of accomplices are."""

import torch

from fedsafe_plugins.defenses.auto.measurements.layers import COPY_COSINE
from fedsafe_plugins.defenses.auto.signals import Measurements, Signal


def measure(round: Measurements) -> Signal:
    layers, ids = round.layers, round.changes.ids
    others = layers.cosines - 2 * torch.eye(len(ids))
    cosine, nearest = others.max(dim=2)
    next_cosine = others.scatter(2, nearest[..., None], -1).amax(dim=2)
    values, alone = (
        layers.if_comparable(each.clamp(-COPY_COSINE, 1 - 1e-6).atanh())
        for each in (cosine, next_cosine)
    )
    return Signal(
        values,
        alone=alone,
        least_spread=layers.chance.clamp(min=0.015),
        relative_spread=0.2,
        describe=lambda i, g: (
            f"changes {layers.names[g]} like client {ids[int(nearest[g, i])]!r} "
            f"(cosine {cosine[g, i]:.2f})"
        ),
    )
