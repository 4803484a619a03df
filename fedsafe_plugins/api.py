"""The public names, for operators, plugin authors and adapters."""

from fedsafe_hooks import (
    FLAG_BELOW,
    MAX_EVIDENCE_BYTES,
    Aggregate,
    Changes,
    ClientUpdate,
    ConfigError,
    Evidence,
    FedSafeError,
    Host,
    Layout,
    Memory,
    Needs,
    NoUpdate,
    Outcome,
    Plugin,
    PluginError,
    Round,
    Score,
    Scores,
    SkipRound,
    State,
    Training,
    Values,
    Verdict,
    hookimpl,
)
from fedsafe_plugins.config.files import parse_file
from fedsafe_plugins.config.model import Config, ConfigSource, setting_name
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.engine.screening import capped_counts
from fedsafe_plugins.hosting.client import answer_question, record_evidence, withheld_under_opacus
from fedsafe_plugins.hosting.launcher.reports import report_guarded_round
from fedsafe_plugins.hosting.patching import Installation
from fedsafe_plugins.hosting.versions import TESTED, check_version
from fedsafe_plugins.storage.codec import pack, unpack
from fedsafe_plugins.storage.model_files import Checkpoint

__all__ = [
    "FLAG_BELOW",
    "MAX_EVIDENCE_BYTES",
    "TESTED",
    "Aggregate",
    "Changes",
    "Checkpoint",
    "ClientUpdate",
    "Config",
    "ConfigError",
    "ConfigSource",
    "Evidence",
    "FedSafeError",
    "Guard",
    "Host",
    "Installation",
    "Layout",
    "Memory",
    "Needs",
    "NoUpdate",
    "Outcome",
    "Plugin",
    "PluginError",
    "Round",
    "Score",
    "Scores",
    "SkipRound",
    "State",
    "Training",
    "Values",
    "Verdict",
    "answer_question",
    "capped_counts",
    "check_version",
    "hookimpl",
    "pack",
    "parse_file",
    "record_evidence",
    "report_guarded_round",
    "setting_name",
    "unpack",
    "withheld_under_opacus",
]
