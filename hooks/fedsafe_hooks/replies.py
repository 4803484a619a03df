"""What comes back from clients."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

MAX_EVIDENCE_BYTES = 16 << 20

State = Mapping[str, Tensor]
"""A model's tensors by name, as `state_dict()` gives them."""

Evidence = Mapping[str, Tensor]
"""A client's claims about its training, named `<defense>.<what>`."""

Values = Mapping[str, Any]
"""Tensors and JSON values, nested in dicts and lists: what can be stored or sent."""


@dataclass(frozen=True, eq=False)
class ClientUpdate:
    """One client's reply. `state` is its whole trained state, not a difference."""

    client_id: str
    state: State = field(repr=False)
    num_examples: float
    evidence: Evidence = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class NoUpdate:
    """Stands for a client that gave nothing to aggregate, so that it still gets a verdict.

    Only `rejected` blames the client. `lost` is a timeout or a crash; `idle` did no training.
    """

    client_id: str
    status: Literal["rejected", "lost", "idle"]
    reason: str
