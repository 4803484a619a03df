"""The limit: no reply may move the model much more than a typical one. It blames nobody."""

import statistics
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import Changes, Layout

# A bound on lengths would hold back every unusual site. At five times the typical pull, only a
# site with most of the data meets the bound.
MAX_PULL = 5.0
# Of two replies, either may be the odd one. This share of the model's length is a small step, so
# the client who sends next to nothing can't hold the other below it.
SMALL_STEP = 1e-3


def pull_factors(changes: Changes, shares: Tensor, memory: dict[str, Any]) -> Tensor:
    """[n]: min(1, MAX_PULL x the typical pull / the pull), a pull being share x length.

    The typical pull is the round's lower median. With fewer than three clients that moved there
    is no majority, so the last round's typical pull gets a vote too.
    """
    pulls = shares * len(changes) * changes.norms
    if not (moved := pulls[pulls > 0].tolist()):
        return torch.ones_like(pulls)
    if len(moved) > 2:
        typical = statistics.median_low(moved)
    else:
        typical = statistics.median_low([*moved, *memory.get("typical", [])])
        typical = max(typical, SMALL_STEP * model_length(changes.layout))
    # A client that is always alone may take longer and longer steps, but never all at once.
    memory["typical"] = [min(moved[0], 2 * typical) if len(changes) == 1 else typical]
    return (MAX_PULL * typical / pulls).clamp(max=1)


def model_length(layout: Layout) -> float:
    """The length of the global state's judged tensors, as one vector."""
    tensors = layout.tensors(layout.global_state)
    norms = [torch.linalg.vector_norm(x.detach(), dtype=layout.dtype) for x in tensors]
    return float(torch.stack(norms).cpu().double().norm())
