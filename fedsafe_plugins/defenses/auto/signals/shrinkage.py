"""A client's change points against the weights themselves, and so makes them smaller."""

from fedsafe_plugins.defenses.auto.signals import Measurements, Signal


def measure(round: Measurements) -> Signal:
    layers = round.layers
    return Signal(
        -layers.weight_cosines.T,
        least_spread=(3 * layers.chance).clamp(min=0.012),
        relative_spread=0.25,
        describe=lambda i, g: f"shrinks the weights of {layers.names[g]} unlike the others",
    )
