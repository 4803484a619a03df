"""How a change compares with the model's last steps, and with the client's own last change.

Honest training answers the model's step: after the model has gone some way, the same data pushes
less that way. A reversed update does the opposite. These features need no other client.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedsafe_hooks import ConfigError
from fedsafe_plugins.defenses.auto.measurements import Measurements, with_others

FEATURES = [
    "with_step",
    "with_trend",
    "repetition",
    "response",
    "turn_agreement",
    "turn_likeness",
    "step_size",
    "new_run",
    "new_client",
]
# The trend covers about the last five steps.
KEPT = 0.8


def measure(round: Measurements) -> dict[str, Tensor]:
    run, now = round.memory.run, round.layers.sketches
    weights, unseen = round.layers.weight_sketch, torch.full_like(now[0], torch.nan)
    if run.setdefault("weights", weights).shape != weights.shape:
        raise ConfigError("its history is of another model. Use a new guard for a new model.")
    step = weights - run["weights"]
    trend = step + KEPT * run.get("trend", 0)
    rounds = run.get("rounds", 0) + 1
    run.update(weights=weights.clone(), step=step, trend=trend, rounds=rounds)

    before = torch.stack([record.get("change", unseen).float() for record in round.records])
    replies = torch.tensor([record.get("replies", 0) for record in round.records])
    for record, sketch, idle in zip(round.records, now, round.idle.tolist(), strict=True):
        if not idle:
            record.update(change=sketch.bfloat16(), replies=record.get("replies", 0) + 1)
    turns = normalize((normalize(now) - normalize(before)).nan_to_num(0))
    alike, known = turns @ turns.T, turns.any(dim=1)
    others = round.others & known
    return {
        "with_step": _cosine(now, step),
        "with_trend": _cosine(now, trend),
        "repetition": _cosine(now, before),
        "response": _cosine(now - before, step),
        "turn_agreement": with_others(alike, others).where(known, torch.nan),
        "turn_likeness": alike.where(others, -torch.inf).amax(dim=1).where(known, torch.nan),
        "step_size": (step.norm() / round.usual(now.norm(dim=1, keepdim=True)))
        .log()
        .expand(len(now)),
        "new_run": torch.full([len(now)], 1 / rounds),
        "new_client": 1 / (1 + replies),
    }


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(dim=-1) / first.norm(dim=-1) / second.norm(dim=-1)
