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
from fedsafe_plugins.hosting.client import (
    answer_question,
    is_withheld,
    pack_evidence,
    record_evidence,
)
from fedsafe_plugins.hosting.leaks import literal, private_files, run_config_leaks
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
from fedsafe_plugins.hosting.shipped_config import (
    CONFIG_KEY,
    config_source,
    guard_table,
    names_a_file,
    refuse_output_in,
    refuse_relative_paths,
)
from fedsafe_plugins.hosting.versions import check_version
from fedsafe_plugins.models.borrowing import holding
from fedsafe_plugins.models.state import cast_like
from fedsafe_plugins.storage.codec import copy_values, map_leaves, pack, unpack
from fedsafe_plugins.storage.npy import read_arrays, write_array

__all__ = [
    "CONFIG_KEY",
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
    "config_source",
    "copy_values",
    "guard_table",
    "holding",
    "hookimpl",
    "is_count",
    "is_number",
    "is_withheld",
    "literal",
    "map_leaves",
    "names_a_file",
    "pack",
    "pack_evidence",
    "parse_file",
    "private_files",
    "read_arrays",
    "record_evidence",
    "refuse_output_in",
    "refuse_relative_paths",
    "run_config_leaks",
    "setting_name",
    "unpack",
    "unpack_evidence",
    "write_array",
]
