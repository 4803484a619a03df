"""Deliberate refusals, and the signal that skips a round."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedsafe_hooks.results import Scores


class FedSafeError(Exception):
    """A deliberate refusal. Its message names the cause and the way out."""


class ConfigError(FedSafeError):
    """The config or the set-up is wrong."""


class PluginError(FedSafeError):
    """A plugin raised, or returned something that its hook doesn't allow."""


class SkipRound(Exception):
    """Raised by a hook to keep the global state as it was. `scores` still reach the verdicts."""

    def __init__(self, reason: str, scores: Scores | None = None) -> None:
        super().__init__(reason)
        self.scores = scores or {}


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Word the refusal of a name that isn't among `known`, offering the nearest."""
    choices = sorted(known)
    hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, choices, n=1))
    return f"Unknown {kind} {reprlib.repr(name)}.{hint} Known: {', '.join(choices) or 'none'}."
