"""Attacks for simulation. Each registers in the entry point group `fedsafe.attacks`.

These names are public: `docs/writing-an-attack.md` describes them.
"""

from fedsafe_plugins.lab.attacks.adversary import Adversary, Trial
from fedsafe_plugins.lab.attacks.backdoors import Backdoor
from fedsafe_plugins.lab.attacks.base import Attack, Wrapper, build_attack
from fedsafe_plugins.lab.tasks import Examples, Task

__all__ = [
    "Adversary",
    "Attack",
    "Backdoor",
    "Examples",
    "Task",
    "Trial",
    "Wrapper",
    "build_attack",
]
