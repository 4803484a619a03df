"""A fitted network's scores as a signal."""

from collections.abc import Sequence

from fedsafe_plugins.defenses.auto.network import HARMS, load_network
from fedsafe_plugins.defenses.auto.reasons import explain
from fedsafe_plugins.defenses.auto.signals import Measurements, Signal

# With two clients, the bad one can bend the model so that the other seems to work against it.
WITHOUT_MAJORITY = 2 / 3


def fitted_signal(round: Measurements, name: str, harms: Sequence[str]) -> Signal:
    """The highest score that the network called `name` gives for any of `harms`."""
    network, outputs = load_network(name), [HARMS.index(harm) for harm in harms]
    inputs = network.standardise(round.features)
    scores, highest = network.scores(inputs)[:, outputs].max(dim=1)
    scores = scores if round.has_majority else WITHOUT_MAJORITY * scores
    return Signal(scores, lambda i: explain(round, i, network, inputs[i], outputs[highest[i]]))
