"""An update works against training as a whole, as a reversed or crafted one does."""

from fedsafe_plugins.defenses.auto.signals import Measurements, Signal
from fedsafe_plugins.defenses.auto.signals._fitted import fitted_signal


def measure(round: Measurements) -> Signal:
    return fitted_signal(round, "updates", ["untargeted"])
