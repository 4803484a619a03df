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
    copies = layers.copies(memory)
    trusted = unsuspected(changes.ids, memory, copies)
    classes = ClassChanges(changes, head, trusted, memory) if head else None
    round, modules = Measurements(changes, layers, classes, trusted, memory), find_signals()
    signals = {name: signal for name in modules if (signal := modules[name].measure(round))}
    scores = judge(round, signals, copies)
    passed = torch.tensor([(scores[id_].value or 0) < FLAG_AT for id_ in changes.ids])
    for module in modules.values():
        if hasattr(module, "remember"):
            module.remember(round, passed)
    if classes:
        classes.remember(passed, memory)
    return scores
