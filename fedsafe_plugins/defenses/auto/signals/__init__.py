"""One signal per file. Each measures one way in which a poisoned update differs from honest ones.

A file's name is its signal's name. It defines `measure(round: Measurements) -> Signal | None`,
and may define `remember(round, passed)`, which is told after the verdicts who trained and passed.
"""

import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType

from torch import Tensor

from fedsafe_hooks import Changes, ConfigError, Memory
from fedsafe_plugins.defenses.auto.measurements.classes import ClassChanges
from fedsafe_plugins.defenses.auto.measurements.layers import LayerChanges


@dataclass(frozen=True)
class Measurements:
    """What a signal may read of a round. Its tensors are shared, so don't change them in place."""

    changes: Changes
    layers: LayerChanges
    classes: ClassChanges | None
    """None unless the model is a classifier."""
    trusted: Tensor
    """[n]: the clients that set the standard."""
    memory: Memory


@dataclass(frozen=True)
class Signal:
    """One measure of each client, as [n, parts]. High is odd, and NaN is not measured."""

    values: Tensor
    least_spread: float | Tensor
    """Differences on this scale never matter, however alike the honest are. Or one per part."""
    describe: Callable[[int, int], str]
    """What was seen, given a client's row and the part."""
    relative_spread: float = 0.0
    """The same, as a share of the usual value."""
    most_spread: float = math.inf
    """Attackers can't stretch the scale beyond this."""
    harmless: float = -math.inf
    """A value up to this accuses nobody, however unusual it is."""
    alone: Tensor | None = None
    """If one other client can raise a client's values: the values without that client's part."""


@cache
def find_signals() -> dict[str, ModuleType]:
    """This package's modules in alphabetical order, except those that start with an underscore."""
    names = sorted(found.name for found in pkgutil.iter_modules(__path__) if found.name[0] != "_")
    modules = {name: import_module(f"{__name__}.{name}") for name in names}
    for module in modules.values():
        if not hasattr(module, "measure"):
            raise ConfigError(f"the signal in {module.__file__} must define `measure(round)`.")
    return modules
