"""The contract between the guard and its plugins. Start reading at `fedsafe_hooks.specs`."""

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
