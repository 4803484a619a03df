"""An update looks like training on swapped or flipped labels."""

from fedsafe_plugins.defenses.auto.signals import Measurements, Signal
from fedsafe_plugins.defenses.auto.signals._fitted import fitted_signal


def measure(round: Measurements) -> Signal:
    return fitted_signal(round, "updates", ["wrong_labels"])
