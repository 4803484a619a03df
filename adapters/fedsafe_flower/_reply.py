"""A client's reply, in terms that both of Flower's APIs share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from fedsafe_flower._wire import Arrays

Native = TypeVar("Native")


@dataclass(frozen=True, eq=False)
class Reply(Generic[Native]):
    """Everything here is the client's claim, but for `id`. `native` is what Flower received."""

    id: str
    native: Native
    arrays: Arrays = field(default_factory=dict)
    count: Any = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    evidence: object = None
    problem: str | None = None
