"""Attacks for simulation. Each registers in the entry point group `fedsafe.attacks`."""

from fedsafe_plugins.lab.attacks.base import Attack

__all__ = ["Attack"]
