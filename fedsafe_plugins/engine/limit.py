"""The limit: no reply may move the model much more than a typical one. It blames nobody."""

import statistics
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import Changes, Layout

# At five times the typical pull, only a site with most of the data meets the bound.
MAX_PULL = 5.0
# A site with unusual data needs long steps. On the suite's tuning half, such a site lost 20 points
# with a bound of twice the typical length, and none lost more than 2 with this one.
MAX_LENGTH = 3.0
# Of two replies, either may be the odd one. So that a client who sends next to nothing can't stall
# the other, the typical pull is at least the first of these shares of the model's length. While one
# pull is under IDLE times the other, it doubles each round up to the second.
SMALL_STEP, LARGE_STEP, IDLE = 1e-3, 0.02, 0.01


def pull_factors(changes: Changes, shares: Tensor, memory: dict[str, Any]) -> Tensor:
    """[n]: min(1, MAX_PULL x typical pull / pull, MAX_LENGTH x typical length / length).

    A pull is share x length, and what is typical is the round's lower median. With fewer than
    three clients that moved there is no majority: the last round's typical pull gets a vote too,
    and lengths have no bound of their own.
    """
    pulls = shares * len(changes) * changes.norms
    if not (moved := pulls[pulls > 0].tolist()):
        return torch.ones_like(pulls)
    typical = (
        statistics.median_low(moved)
        if len(moved) > 2
        else _without_majority(moved, memory.get("typical", []), changes.layout)
    )
    # A client that always moves alone may take longer and longer steps, but never all at once.
    memory["typical"] = [min(moved[0], 2 * typical) if len(moved) == 1 else typical]
    factors = (MAX_PULL * typical / pulls).clamp(max=1)
    if len(moved) < 3:
        return factors
    return factors.minimum(MAX_LENGTH * changes.norms[pulls > 0].median() / changes.norms)


def _without_majority(pulls: list[float], last: list[float], layout: Layout) -> float:
    scale = max(model_length(layout), 1)  # A model may start at 0.
    # With no other reply and no earlier round, only the model's own length is a measure.
    others = last or [scale] * (len(pulls) == 1)
    typical = statistics.median_low([*pulls, *others])
    if last and min(pulls) < IDLE * max(pulls):
        typical = max(typical, min(2 * last[0], LARGE_STEP * scale))
    return max(typical, SMALL_STEP * scale)


def model_length(layout: Layout) -> float:
    """The length of the global state's judged tensors, as one vector."""
    tensors = layout.tensors(layout.global_state)
    norms = [torch.linalg.vector_norm(x.detach(), dtype=layout.dtype) for x in tensors]
    return float(torch.stack(norms).cpu().double().norm())
