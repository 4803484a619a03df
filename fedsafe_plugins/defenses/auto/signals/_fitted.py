"""A fitted network's scores as a signal."""

from collections.abc import Sequence

from fedsafe_plugins.defenses.auto.network import HARMS, load_network
from fedsafe_plugins.defenses.auto.reasons import explain
from fedsafe_plugins.defenses.auto.signals import Measurements, Signal


def fitted_signal(round: Measurements, name: str, harms: Sequence[str]) -> Signal:
    """The highest score that the network called `name` gives for any of `harms`."""
    network, outputs = load_network(name), [HARMS.index(harm) for harm in harms]
    inputs = network.standardise(round.features)
    scores, highest = network.scores(inputs)[:, outputs].max(dim=1)
    return Signal(scores, lambda i: explain(round, i, network, inputs[i], outputs[highest[i]]))
