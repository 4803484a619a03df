"""FLShield: clients validate candidate models on their own data."""

from fedsafe_plugins.defenses.baselines.flshield.plugin import FLShield

__all__ = ["FLShield"]
