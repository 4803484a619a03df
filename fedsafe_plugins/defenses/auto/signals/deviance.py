"""A client's last layer misreads the median class representations. This is FedRACE's measure."""

import torch

from fedsafe_plugins.defenses.auto.signals import Measurements, Signal
from fedsafe_plugins.models.classifier.deviance import client_residuals


def measure(round: Measurements) -> Signal | None:
    if (classes := round.classes) is None:
        return None
    deviance = torch.full([len(round.changes)], torch.nan)
    if classes.medians:
        residuals = client_residuals(*classes.heads, *classes.medians)[0]
        # Like a logarithm, but Eq. 12 can be negative.
        deviance = (residuals / len(classes.directions)).asinh()
    return Signal(
        classes.if_measured(deviance),
        least_spread=0.15,
        describe=lambda i, _: "its last layer misreads the round's class representations",
    )
