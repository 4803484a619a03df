"""A class's row moves toward another class, as it does when that class's labels are flipped."""

import torch
from torch.nn.functional import normalize

from fedsafe_plugins.defenses.auto.measurements.classes import corroborated
from fedsafe_plugins.defenses.auto.signals import Measurements, Signal
from fedsafe_plugins.kernels import inner_products

RIDGE = 0.01


def measure(round: Measurements) -> Signal | None:
    if (classes := round.classes) is None:
        return None
    directions, count = classes.directions, len(classes.directions)
    # Ridge regression of each row on the class directions says which classes pulled it.
    identity = torch.eye(count).to(directions)
    readers = torch.linalg.solve(directions @ directions.T + RIDGE * identity, directions)
    pulls = inner_products(classes.rest.flatten(0, 1), normalize(readers, dim=1))
    pulls = pulls.view(-1, count, count).mul_((1 - identity) * classes.known[:, None])
    # A client's main class has a long row, which magnifies any error in the directions.
    pulls /= classes.rest.norm(dim=2, keepdim=True).clamp(min=1).sqrt()
    pull, pair = corroborated(pulls.flatten(1)).max(dim=1)
    return Signal(
        classes.if_measured(pull),
        alone=classes.if_measured(corroborated(pulls.flatten(1), witnesses=2).amax(dim=1)),
        least_spread=0.018 * classes.spread_factor,
        most_spread=0.045 * classes.spread_factor,
        describe=lambda i, _: f"pulls class {pair[i] % count} toward class {pair[i] // count}",
    )
