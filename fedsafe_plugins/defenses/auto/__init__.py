"""The default defense, whose rule `fedrace` also runs under `rule: hardened`."""

from fedsafe_plugins.defenses.auto.measurements import LEAST_PEERS
from fedsafe_plugins.defenses.auto.plugin import Auto

__all__ = ["LEAST_PEERS", "Auto"]
