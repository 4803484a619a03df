"""One signal per file. Each scores the replies for one sign of harm.

A file's name is its signal's name. It defines `measure(round: Measurements) -> Signal | None`.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType

from torch import Tensor

from fedsafe_hooks import ConfigError
from fedsafe_plugins.defenses.auto.measurements import Measurements

__all__ = ["Measurements", "Signal", "find_signals"]


@dataclass(frozen=True)
class Signal:
    """A score for each client: 1 flags at the default threshold, and NaN is not measured."""

    scores: Tensor
    describe: Callable[[int], str]
    """What was seen, given a client's row. The operator may show it to that client."""


@cache
def find_signals() -> dict[str, ModuleType]:
    """This package's modules in alphabetical order, except those that start with an underscore."""
    names = sorted(found.name for found in pkgutil.iter_modules(__path__) if found.name[0] != "_")
    modules = {name: import_module(f"{__name__}.{name}") for name in names}
    for module in modules.values():
        if not hasattr(module, "measure"):
            raise ConfigError(f"the signal in {module.__file__} must define `measure(round)`.")
    return modules
