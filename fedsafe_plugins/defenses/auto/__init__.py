"""The default defense, whose rule `fedrace` also runs under `rule: hardened`."""

from fedsafe_plugins.defenses.auto.plugin import ENOUGH_TO_VOTE, Auto

__all__ = ["ENOUGH_TO_VOTE", "Auto"]
