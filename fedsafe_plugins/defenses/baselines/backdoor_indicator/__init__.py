"""BackdoorIndicator."""

from fedsafe_plugins.defenses.baselines.backdoor_indicator.plugin import BackdoorIndicator

__all__ = ["BackdoorIndicator"]
