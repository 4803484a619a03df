"""The setting `clients_send`: replies that hold a difference or a gradient, and not the weights."""

from collections.abc import Mapping
from typing import Any

import torch

from fedsafe_hooks import State
from fedsafe_plugins.engine.well_formed import is_dense
from fedsafe_plugins.models.state import wide_dtype

# A gradient is judged as the step that it would give at a learning rate of 1.
SIGNS = {"differences": 1, "gradients": -1}


def as_weights(sent: Any, global_state: State, form: str | None) -> Any:
    """What a client sent, as its trained state. What doesn't fit is left for screening to find."""
    if form not in SIGNS or not isinstance(sent, Mapping):
        return sent
    return {key: _add(global_state.get(key), x, SIGNS[form]) for key, x in sent.items()}


def as_sent(state: State, global_state: State, form: str | None) -> State:
    """Undo `as_weights`."""
    if form not in SIGNS:
        return state
    return {
        key: SIGNS[form] * (x - global_state[key]) if _adds(x, global_state.get(key)) else x
        for key, x in state.items()
    }


def _add(old: Any, step: Any, sign: int) -> Any:
    if not _adds(old, step):
        return step
    if step.is_floating_point() != old.is_floating_point() or step.is_complex() != old.is_complex():
        return step
    wide = wide_dtype(old)  # In 16 bits the sum would round a small step away.
    return torch.add(old.detach().to(wide), step.to(old.device, wide), alpha=sign)


def _adds(first: Any, second: Any) -> bool:
    return all(is_dense(x) and x.dtype != torch.bool for x in (first, second)) and (
        first.shape == second.shape
    )
