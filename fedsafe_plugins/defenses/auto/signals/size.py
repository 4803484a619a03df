"""A client changes a group of layers much more than the others do."""

import torch

from fedsafe_plugins.defenses.auto.signals import Measurements, Signal


def measure(round: Measurements) -> Signal:
    layers = round.layers
    # More examples mean more steps, but a count is a claim: it excuses a factor of 3 at most.
    counts = torch.tensor([update.num_examples for update in round.changes.updates]).double()
    excused = (counts / counts.median()).sqrt().clamp(1, 3)
    norms = layers.norms + layers.negligible
    times = norms / norms[:, round.trusted].median(dim=1, keepdim=True).values
    return Signal(
        (norms / excused).log().where((norms > 0) & ~layers.only_decays, torch.nan).T,
        # Running statistics follow a client's data, and differ as much as that does.
        least_spread=torch.where(layers.trained, 0.1, 0.35),
        most_spread=0.5,
        describe=lambda i, g: f"changes {layers.names[g]} {times[g, i]:.1f} times as much as most",
    )
