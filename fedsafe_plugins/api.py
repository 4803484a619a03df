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
    Options,
    Outcome,
    Plugin,
    PluginError,
    Review,
    Round,
    Score,
    Scores,
    Server,
    SkipRound,
    State,
    Text,
    Texts,
    Training,
    Values,
    Verdict,
    hookimpl,
)
from fedsafe_plugins.audit.log import LOG_NAME
from fedsafe_plugins.config.files import parse_file
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.config.reading import ConfigSource, setting_name
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.engine.resume import Checkpoint
from fedsafe_plugins.hosting.client import answer_question, record_evidence, withheld_under_opacus
from fedsafe_plugins.hosting.leaks import literal, private_files, private_settings
from fedsafe_plugins.hosting.metrics import is_count, is_number
from fedsafe_plugins.hosting.patching import Installation
from fedsafe_plugins.hosting.replies import (
    Handover,
    Mean,
    Original,
    Reply,
    Survivors,
    unpack_evidence,
)
from fedsafe_plugins.hosting.session import Session, Toolkit
from fedsafe_plugins.hosting.versions import check_version
from fedsafe_plugins.models.borrowing import holding
from fedsafe_plugins.models.state import cast_like
from fedsafe_plugins.storage.codec import copy_values, map_leaves, pack, unpack

__all__ = [
    "FLAG_BELOW",
    "LOG_NAME",
    "MAX_EVIDENCE_BYTES",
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
    "Handover",
    "Host",
    "Installation",
    "Layout",
    "Mean",
    "Memory",
    "Needs",
    "NoUpdate",
    "Options",
    "Original",
    "Outcome",
    "Plugin",
    "PluginError",
    "Reply",
    "Review",
    "Round",
    "Score",
    "Scores",
    "Server",
    "Session",
    "SkipRound",
    "State",
    "Survivors",
    "Text",
    "Texts",
    "Toolkit",
    "Training",
    "Values",
    "Verdict",
    "answer_question",
    "cast_like",
    "check_version",
    "copy_values",
    "holding",
    "hookimpl",
    "is_count",
    "is_number",
    "literal",
    "map_leaves",
    "pack",
    "parse_file",
    "private_files",
    "private_settings",
    "record_evidence",
    "setting_name",
    "unpack",
    "unpack_evidence",
    "withheld_under_opacus",
]
