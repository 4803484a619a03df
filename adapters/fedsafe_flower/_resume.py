"""What a strategy and a simulation must get back when a run is resumed."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedsafe_flower._seams import is_a, simulated_nodes
from fedsafe_plugins import ConfigError, Values

OPTIMISER = ("momentum_vector", "m_t", "v_t", "current_weights")
ADAPTIVE_CLIPPING = ("clipping_norm", "clip_norm")
REGISTRATION_SECONDS = 30


def server_state(layers: Sequence[Any]) -> list[Values]:
    """The server optimiser's state and any adapted clipping norm, for each wrapped strategy."""
    return [
        {name: _stored(getattr(layer, name)) for name in _kept(layer) if hasattr(layer, name)}
        for layer in layers
    ]


def restore_server_state(layers: Sequence[Any], saved: Sequence[Values]) -> None:
    """Undo `server_state`."""
    for layer, values in zip(layers, saved, strict=True):
        if getattr(layer, "accountant", None):
            raise ConfigError(
                "A resumed run would begin its privacy accounting at zero, and understate what "
                "was spent. Start afresh, with start_from set to a model of the earlier run."
            )
        for name, value in values.items():
            setattr(layer, name, _restored(value))


def match_nodes(grid: Any, earlier: Sequence[str]) -> dict[str, str]:
    """A simulation draws new node ids each time. Map them to the earlier ones, by partition."""
    deadline = time.monotonic() + REGISTRATION_SECONDS
    while len(nodes := simulated_nodes(grid)) < len(earlier) and time.monotonic() < deadline:
        time.sleep(0.05)
    if len(nodes) != len(earlier):
        raise ConfigError(
            f"The saved run simulated {len(earlier)} nodes, and this one has {len(nodes)}, so "
            "history would attach to the wrong data. Use the same number, or start afresh."
        )
    return dict(zip(nodes, earlier, strict=True))


def _kept(layer: Any) -> tuple[str, ...]:
    if is_a(layer, "FedAvgM", "FedOpt"):
        return OPTIMISER
    return ADAPTIVE_CLIPPING if is_a(layer, "*Adaptive*") else ()


def _stored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stored(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_stored, value))
    return torch.tensor(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _restored(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_restored, value))
    return value.numpy() if isinstance(value, torch.Tensor) else value
