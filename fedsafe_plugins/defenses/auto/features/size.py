"""How large a change is, and in which layers."""

import torch
from torch import Tensor

from fedsafe_plugins.defenses.auto.measurements import Measurements

FEATURES = ["size", "growth", "first_share", "last_share", "top_share", "evenness"]
# Beyond e^1.5, about 4.5 times, a larger change looks no worse. The limit deals with it.
MOST = 1.5


def measure(round: Measurements) -> dict[str, Tensor]:
    layers = round.layers
    lengths = layers.lengths
    before = torch.tensor([record.get("length", torch.nan) for record in round.records])
    for record, length, idle in zip(round.records, lengths.tolist(), round.idle, strict=True):
        if not idle:
            record["length"] = length
    shares = (layers.grams.diagonal(dim1=1, dim2=2).sqrt() / lengths + 0.01).nan_to_num(1).log().T
    excess = shares - round.usual(shares)
    sketches = layers.sketches
    return {
        "size": (lengths / round.usual(lengths[:, None])).log().clamp(-MOST, MOST),
        "growth": (lengths / before).log().clamp(-MOST, MOST),
        "first_share": excess[:, 0],
        "last_share": excess[:, -1],
        "top_share": excess.amax(dim=1),
        "evenness": sketches.abs().mean(dim=1) / sketches.square().mean(dim=1).sqrt(),
    }
