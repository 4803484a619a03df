"""What an adapter gives a session, and what the session hands back to the toolkit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedsafe_hooks import (
    MAX_EVIDENCE_BYTES,
    ClientUpdate,
    Evidence,
    FedSafeError,
    NoUpdate,
    Outcome,
    State,
)
from fedsafe_plugins.engine.well_formed import is_dense
from fedsafe_plugins.storage.codec import unpack


@dataclass(frozen=True, eq=False)
class Reply:
    """A reply as it came. Everything but `id` is the client's claim, and may be of any type."""

    id: str
    state: Any = field(default_factory=dict, repr=False)
    count: Any = None
    evidence: Any = field(default=None, repr=False)
    """Tensors by name, or the bytes that `pack` made of them."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    side_state: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Further states that the server sums, such as SCAFFOLD's control variate, by name."""
    problem: str | None = None
    """Why it must be rejected, if that is known already."""
    native: Any = field(default=None, repr=False)
    """The toolkit's own object, for the adapter to find again."""


@dataclass(frozen=True)
class Original:
    """Give the toolkit the replies exactly as they came."""


@dataclass(frozen=True, eq=False)
class Mean:
    """Give the toolkit `state` as its only reply. `replies` bring the survivors' metrics."""

    state: State
    replies: list[Reply]
    outcome: Outcome


@dataclass(frozen=True, eq=False)
class Survivors:
    """Give the toolkit's own rule these replies. Each count is multiplied by its weight."""

    replies: list[Reply]
    outcome: Outcome


Handover = Original | Mean | Survivors


def as_update(reply: Reply, sent: State, needs_count: bool) -> ClientUpdate | NoUpdate:
    """A reply in the engine's terms."""
    if reply.count is None and _is_unchanged(reply.state, sent):
        return NoUpdate(reply.id, "idle", "sent no example count and no change")
    if reply.problem:
        return NoUpdate(reply.id, "rejected", reply.problem)
    if reply.count is None and needs_count:
        return NoUpdate(reply.id, "rejected", "it sent no example count")
    try:
        evidence = unpack_evidence(reply.evidence)
    except FedSafeError as error:
        return NoUpdate(reply.id, "rejected", str(error))
    return ClientUpdate(reply.id, reply.state, 1 if reply.count is None else reply.count, evidence)


def unpack_evidence(data: object) -> Evidence:
    """Decode what a client attached, if anything."""
    if data is None or isinstance(data, Mapping):
        return data or {}
    if not isinstance(data, bytes) or len(data) > MAX_EVIDENCE_BYTES:
        raise FedSafeError(f"its evidence is not packed into {MAX_EVIDENCE_BYTES:,} bytes or fewer")
    try:
        return unpack(data)
    except FedSafeError as error:
        raise FedSafeError(f"its evidence is unreadable: {error}") from None


def _is_unchanged(state: Any, sent: State) -> bool:
    return isinstance(state, Mapping) and all(
        is_dense(new) and is_dense(old := sent.get(key)) and old.equal(new.to(old))
        for key, new in state.items()
    )
