"""What hooks answer, and what a round ends in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from torch import Tensor

from fedsafe_hooks.replies import ClientUpdate, State

FLAG_BELOW = 0.5


@dataclass(frozen=True)
class Score:
    """One defense's view of one client.

    `weight` is trust in [0, 1] and `reason` a sentence for the operator. `value` and
    `threshold` are the statistic behind them and where it was cut, for the audit log.
    """

    weight: float
    reason: str = ""
    value: float | None = None
    threshold: float | None = None
    watched: bool = False
    """The client is unusual, keeps its weight and is blamed for nothing. `reason` says how."""
    signals: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The named scores behind `value`."""


Scores = Mapping[str, Score]
"""Scores by client id. A client that is left out keeps a weight of 1."""


@dataclass(frozen=True, eq=False)
class Aggregate:
    """A rule's change to the global state, with the scores that it formed on the way."""

    change: Tensor
    scores: Scores


@dataclass(frozen=True, eq=False)
class Review:
    """What `post_aggregate` makes of a model. With no arguments it accepts the model."""

    scores: Scores = field(default_factory=dict)
    """A weight of 0 blames a client, and rejects the model. Every other weight is 1."""
    state: State | None = None
    """A repaired model, to broadcast in its place."""
    reason: str = ""
    """Why it was repaired, for the log."""


@dataclass(frozen=True)
class Verdict:
    """What became of one reply. `weight` is the product of the defenses' weights."""

    status: Literal["judged", "watched", "rejected", "lost", "idle"]
    """A judged reply is "watched" if some score marks it as unusual, and it isn't flagged."""
    weight: float
    reasons: tuple[str, ...] = ()
    scores: Mapping[str, Score] = field(default_factory=dict)
    connection: str | None = None
    """The toolkit's id for a client that the operator has given a name."""
    drilled: bool = False
    """A drill replaced this update with an attack."""

    @property
    def flagged(self) -> bool:
        """Whether the client stands accused."""
        return self.weight < FLAG_BELOW

    @property
    def watched(self) -> bool:
        """Whether the client is unusual, without being accused."""
        return self.status == "watched"


@dataclass(frozen=True, eq=False)
class Outcome:
    """The result of a round.

    `state` and `survivors` are computed from the round's inputs when first read, so read them
    before changing those tensors.

    In monitor mode `enforced` is false: `verdicts` and `skip_reason` say what would have
    happened, and `state` is the plain mean of the replies that can be averaged.
    """

    number: int
    verdicts: Mapping[str, Verdict]
    shares: Mapping[str, float]
    """Each survivor's part of the weighted mean, by client id. They sum to 1."""
    skip_reason: str | None
    enforced: bool
    seconds: float
    _state: Callable[[], dict[str, Tensor]] = field(repr=False)
    _survivors: Callable[[], list[ClientUpdate]] = field(repr=False)
    notes: tuple[str, ...] = ()
    """What happened to the round as a whole, such as a repair of the model."""
    blind_spots: tuple[str, ...] = ()
    """What the defenses can't see in this setup, as their `start_run` hooks said."""

    @property
    def skipped(self) -> bool:
        """Whether the global state stays as it was."""
        return not self.shares

    @property
    def flagged(self) -> list[str]:
        """The ids of the accused clients."""
        return [client for client, verdict in self.verdicts.items() if verdict.flagged]

    @property
    def watched(self) -> list[str]:
        """The ids of the clients that are unusual, and not accused."""
        return [client for client, verdict in self.verdicts.items() if verdict.watched]

    @cached_property
    def state(self) -> dict[str, Tensor]:
        """The new global state, or a copy of the old one if the round was skipped."""
        return self._state()

    @cached_property
    def survivors(self) -> list[ClientUpdate]:
        """The surviving updates, for a toolkit that runs its own rule on them.

        `num_examples` is the capped count times the weight. `state` is the very object that
        was sent, unless a `pre_aggregate` hook transformed it.
        """
        return self._survivors()
