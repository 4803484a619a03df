"""A class's row rises without moving toward that class, as under a backdoor or a reversal."""

from fedsafe_plugins.defenses.auto.measurements.classes import corroborated
from fedsafe_plugins.defenses.auto.signals import Measurements, Signal


def measure(round: Measurements) -> Signal | None:
    if (classes := round.classes) is None:
        return None
    boosts = classes.mismatch * (classes.rise.clamp(min=1) * classes.known).sqrt()
    boost, raised = corroborated(boosts).max(dim=1)
    return Signal(
        classes.if_measured(boost),
        alone=classes.if_measured(corroborated(boosts, witnesses=2).amax(dim=1)),
        least_spread=0.04 * classes.spread_factor,
        # As a few classes are learned, only hard examples raise a row, and they look odd.
        relative_spread=0.45 * (classes.spread_factor - 1),
        most_spread=0.12 * classes.spread_factor,
        describe=lambda i, _: f"raises class {raised[i]} without examples that look like it",
    )
