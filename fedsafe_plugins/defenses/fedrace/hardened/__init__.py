"""The hardened rule, which `fedrace` and `auto` share.

Each *signal* measures one way in which a poisoned update differs from an honest one: `layers`
has those that fit any model, `classes` those of a classifier's last layer. `suspicion` compares
every signal with what honest clients look like, and lets the evidence add up over rounds.
"""

import torch

from fedsafe_hooks import Changes, Memory, Scores
from fedsafe_plugins.defenses.fedrace.hardened.classes import ClassSignals
from fedsafe_plugins.defenses.fedrace.hardened.layers import LayerSignals
from fedsafe_plugins.defenses.fedrace.hardened.survey import Survey
from fedsafe_plugins.defenses.fedrace.hardened.suspicion import FLAG_AT, judge, unsuspected
from fedsafe_plugins.models.classifier.head import Head


def score(changes: Changes, survey: Survey, head: Head | None, memory: Memory) -> Scores:
    """Judge a round, and learn from the clients that pass."""
    layers = LayerSignals(changes, survey)
    copies = layers.copies(memory)
    trusted = unsuspected(changes.ids, memory, copies)
    signals = layers.signals(trusted, memory)
    classes = ClassSignals(changes, head, trusted, memory) if head else None
    scores = judge(
        changes.ids,
        [*signals, *(classes.signals() if classes else ())],
        copies,
        layers.sizes(trusted),
        memory,
    )
    passed = torch.tensor([(scores[id_].value or 0) < FLAG_AT for id_ in changes.ids])
    layers.remember(passed, memory)
    if classes:
        classes.remember(passed, memory)
    return scores
