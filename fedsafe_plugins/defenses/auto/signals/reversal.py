"""With no majority, a client turns against its own earlier update by more than training can.

After the model has taken a step, stable training changes its update by at most twice that step.
"""

import torch

from fedsafe_plugins.defenses.auto.features import NAMES
from fedsafe_plugins.defenses.auto.signals import Measurements, Signal

# From this cosine on, two updates lie along one line.
ALIGNED = 0.5


def measure(round: Measurements) -> Signal | None:
    if round.has_majority:
        for record in round.records:
            record.pop("reversal", None)
        return None
    values = round.features[:, 0]
    cosine, growth = values[:, NAMES.index("repetition")], values[:, NAMES.index("growth")].exp()
    steps = round.memory.run["step"].norm() * growth / round.layers.sketches.norm(dim=1)
    # In lengths of the earlier update: how far the new one falls short of it, over what noise and
    # the step can explain.
    scores = (1 - cosine * growth) / (1 + 2 * steps) * (cosine < -ALIGNED)
    # A client that has turned stays turned for as long as it keeps to its new direction.
    turned = torch.tensor([record.get("reversal", 0.0) for record in round.records])
    scores = torch.where(turned >= 1, turned * (cosine > ALIGNED), scores)
    for record, score in zip(round.records, scores.nan_to_num(0).tolist(), strict=True):
        record["reversal"] = score
    reason = (
        "its update is the reverse of its earlier ones, and the model's steps don't explain that"
    )
    return Signal(scores, lambda _: reason)
