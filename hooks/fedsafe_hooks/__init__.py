"""The contract between the guard and its plugins. Start reading at `fedsafe_hooks.specs`.

Names load on first use, so that a command can raise the errors without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedsafe_hooks.changes import Changes
    from fedsafe_hooks.context import Host, Memory, Round, Server, Training
    from fedsafe_hooks.errors import ConfigError, FedSafeError, PluginError, SkipRound
    from fedsafe_hooks.layout import Layout
    from fedsafe_hooks.plugin import Needs, Options, Plugin, Text, Texts
    from fedsafe_hooks.replies import (
        MAX_EVIDENCE_BYTES,
        ClientUpdate,
        Evidence,
        NoUpdate,
        State,
        Values,
    )
    from fedsafe_hooks.results import FLAG_BELOW, Aggregate, Outcome, Review, Score, Scores, Verdict
    from fedsafe_hooks.specs import hookimpl
else:
    # `errors` is searched first, because it alone needs no torch.
    _MODULES = ("errors", "changes", "context", "layout", "plugin", "replies", "results", "specs")

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            if name in (names := vars(import_module(f"{__name__}.{module}"))):
                return names[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "FLAG_BELOW",
    "MAX_EVIDENCE_BYTES",
    "Aggregate",
    "Changes",
    "ClientUpdate",
    "ConfigError",
    "Evidence",
    "FedSafeError",
    "Host",
    "Layout",
    "Memory",
    "Needs",
    "NoUpdate",
    "Options",
    "Outcome",
    "Plugin",
    "PluginError",
    "Review",
    "Round",
    "Score",
    "Scores",
    "Server",
    "SkipRound",
    "State",
    "Text",
    "Texts",
    "Training",
    "Values",
    "Verdict",
    "hookimpl",
]
