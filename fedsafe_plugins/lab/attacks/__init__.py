"""Attacks for simulation. Each registers in the entry point group `fedsafe.attacks`."""

from fedsafe_plugins.lab.attacks.base import Attack, build_attack

__all__ = ["Attack", "build_attack"]
