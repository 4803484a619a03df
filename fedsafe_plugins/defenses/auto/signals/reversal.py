"""With no majority, a client turns against its own earlier update by more than training can.

After the model has taken a step, stable training changes its update by at most twice that step.
"""

import torch

from fedsafe_plugins.defenses.auto.signals import Measurements, Signal

# Twice the step, and once more for noise.
MOST_STEPS = 3
# Above this cosine, a change is another one, and not the earlier one reversed.
REVERSED = -0.5


def measure(round: Measurements) -> Signal | None:
    if round.has_majority:
        for record in round.records:
            record.pop("reference", None)
        return None
    now, step = round.layers.sketches, round.memory.run["step"]
    unseen = torch.full_like(step, torch.nan)
    before = torch.stack([record.get("reference", unseen).float() for record in round.records])
    length = before.norm(dim=1)
    along = (now * before).sum(dim=1) / length
    cosine = along / now.norm(dim=1)
    scores = (length - along) / (MOST_STEPS * length.maximum(step.norm())) * (cosine < REVERSED)
    for record, sketch, odd in zip(round.records, now, (scores >= 1) | round.idle, strict=True):
        if not odd:
            record["reference"] = sketch.bfloat16()
    return Signal(
        scores,
        lambda i: (
            f"its update is the reverse of its own earlier one (cosine {cosine[i]:.2f}), "
            "by more than the model's last step can explain"
        ),
    )
