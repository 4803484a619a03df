"""A client's change points against its own last accepted change."""

import torch

from fedsafe_plugins.defenses.auto.signals import Measurements, Signal


def measure(round: Measurements) -> Signal:
    now = round.layers.sketches
    unseen = torch.full_like(now[0], torch.nan)
    last = [round.memory.clients[id_].get("sketch", unseen) for id_ in round.changes.ids]
    before = torch.stack([sketch if sketch.shape == unseen.shape else unseen for sketch in last])
    cosine = (now * before).sum(dim=1) / now.norm(dim=1) / before.norm(dim=1)
    return Signal(
        -cosine[:, None],
        least_spread=0.15,
        harmless=0,
        describe=lambda i, _: f"turns against its own last update (cosine {cosine[i]:.2f})",
    )


def remember(round: Measurements, passed: torch.Tensor) -> None:
    """Keep a few values of each accepted change, to compare its client's next one with."""
    for i in passed.nonzero().flatten().tolist():
        round.memory.clients[round.changes.ids[i]]["sketch"] = round.layers.sketches[i].clone()
