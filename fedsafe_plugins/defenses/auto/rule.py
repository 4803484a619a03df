"""One round: take the measurements, compute each signal from them, score, and learn."""

import torch

from fedsafe_hooks import Changes, ConfigError, Memory, Scores
from fedsafe_plugins.defenses.auto.history import ANOTHER_MODEL
from fedsafe_plugins.defenses.auto.measurements.classes import ClassChanges
from fedsafe_plugins.defenses.auto.measurements.layers import LayerChanges
from fedsafe_plugins.defenses.auto.scoring import FLAG_AT, judge, unsuspected
from fedsafe_plugins.defenses.auto.signals import Measurements, find_signals
from fedsafe_plugins.models.classifier.head import Head


def score(changes: Changes, layers: LayerChanges, head: Head | None, memory: Memory) -> Scores:
    """Judge a round, and learn from the clients that pass."""
    if head is None and "classes" in memory.run:
        raise ConfigError(ANOTHER_MODEL)
    idle, copies = layers.idle(memory), layers.copies(memory)
    # Two look-alikes are evidence only as a minority. Among four they may be the usual ones.
    excused = ~copies & ((~idle).sum() <= 4)
    eligible = ~idle & ~copies if (~idle & ~copies).any() else ~idle
    trusted = unsuspected(changes.ids, memory, eligible)
    classes = ClassChanges(changes, head, trusted, memory) if head else None
    round, modules = Measurements(changes, layers, classes, trusted, memory), find_signals()
    signals = {name: signal for name in modules if (signal := modules[name].measure(round))}
    scores = judge(round, signals, eligible, excused, idle)
    passed = torch.tensor([(scores[id_].value or 0) < FLAG_AT for id_ in changes.ids]) & ~idle
    layers.remember(passed, memory)
    for module in modules.values():
        if hasattr(module, "remember"):
            module.remember(round, passed)
    if classes:
        classes.remember(passed, memory)
    return scores
