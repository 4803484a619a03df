"""An update looks harmful, given the class representations that came with it.

Representations are a claim. They are a signal of their own, so that they can never excuse.
"""

from dataclasses import replace

import torch

from fedsafe_plugins.defenses.auto.network import HARMS
from fedsafe_plugins.defenses.auto.signals import Measurements, Signal
from fedsafe_plugins.defenses.auto.signals._fitted import fitted_signal
from fedsafe_plugins.models.classifier.representations import REPRESENTATIONS


def measure(round: Measurements) -> Signal | None:
    sent = [REPRESENTATIONS in update.evidence for update in round.changes.updates]
    if not (round.head and any(sent)):
        return None
    signal = fitted_signal(round, "representations", HARMS)
    return replace(signal, scores=signal.scores.where(torch.tensor(sent), torch.nan))
