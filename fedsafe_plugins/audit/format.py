"""The shape of a line of `rounds.jsonl`, as the report checks it."""

from typing import Annotated, Literal, get_args

from pydantic import Field
from typing_extensions import NotRequired, TypedDict

Status = Literal["judged", "watched", "rejected", "lost", "idle"]
STATUSES: tuple[Status, ...] = get_args(Status)

_Fraction = Annotated[float, Field(ge=0, le=1)]
_Finite = Annotated[float, Field(allow_inf_nan=False)]


class LoggedScore(TypedDict):
    """One defense's view of one reply."""

    weight: _Fraction
    value: NotRequired[_Finite]
    threshold: NotRequired[_Finite]
    watched: NotRequired[bool]
    signals: NotRequired[dict[str, _Finite]]


class LoggedVerdict(TypedDict):
    """What became of one reply."""

    status: Status
    weight: _Fraction
    flagged: bool
    share: _Finite
    reasons: list[str]
    scores: dict[str, LoggedScore]
    connection: NotRequired[str]
    drilled: NotRequired[bool]


class LoggedRound(TypedDict):
    """One line. Fields that a reader doesn't know are ignored."""

    version: Annotated[int, Field(ge=1)]
    round: Annotated[int, Field(ge=0, lt=2**53)]
    time: str
    mode: Literal["enforce", "monitor"]
    skip_reason: str | None
    seconds: Annotated[_Finite, Field(ge=0)]
    verdicts: dict[str, LoggedVerdict]
    notes: NotRequired[list[str]]
    blind_spots: NotRequired[list[str]]
