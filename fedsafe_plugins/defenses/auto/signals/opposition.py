"""A client's change points against the sum of the other trusted clients' directions."""

import torch

from fedsafe_plugins.defenses.auto.signals import Measurements, Signal


def measure(round: Measurements) -> Signal:
    layers = round.layers
    peers = (round.trusted & ~torch.eye(len(round.changes), dtype=torch.bool)).double()
    length_of_sum = ((peers @ layers.cosines) * peers).sum(dim=2).sqrt()
    cosine = (layers.cosines * peers).sum(dim=2) / length_of_sum
    return Signal(
        layers.if_comparable(-cosine.where(peers.sum(dim=1) > 1, torch.nan)),
        least_spread=layers.chance.clamp(0.02, 0.2),
        relative_spread=0.3,
        describe=lambda i, g: (
            f"moves {layers.names[g]} against the others (cosine {cosine[g, i]:.2f})"
        ),
    )
