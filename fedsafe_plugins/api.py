"""The public names, for operators, plugin authors and adapters."""

from fedsafe_hooks import (
    FLAG_BELOW,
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
from fedsafe_plugins.checkpoints import Checkpoint
from fedsafe_plugins.client import answer_question, record_evidence, withheld_under_opacus
from fedsafe_plugins.codec import pack, unpack
from fedsafe_plugins.config import Config, ConfigSource, setting_name
from fedsafe_plugins.guard import Guard
from fedsafe_plugins.launcher.installation import Installation
from fedsafe_plugins.launcher.reports import report_guarded_round
from fedsafe_plugins.launcher.versions import TESTED, check_version
from fedsafe_plugins.screening import MAX_EVIDENCE_BYTES, capped_counts
from fedsafe_plugins.settings_files import parse_file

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
