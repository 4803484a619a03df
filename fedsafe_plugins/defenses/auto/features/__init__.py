"""The numbers that describe a reply to the fitted networks, one group per file.

Each file defines `measure(round)`, which gives [n] values by name, with NaN for what can't be
measured. No feature depends on a verdict, on an example count or on a threshold.
"""

import torch
from torch import Tensor

from fedsafe_plugins.defenses.auto.features import (
    classes,
    direction,
    inputs,
    past,
    representations,
    size,
)
from fedsafe_plugins.defenses.auto.measurements import LEAST_PEERS, Measurements

GROUPS = (size, direction, past, inputs, classes, representations)
NAMES = [name for group in GROUPS for name in group.FEATURES]
VIEWS = ("value", "deviation", "habit")
# A habit covers about the last three replies.
KEPT = 0.7


def measure_features(round: Measurements) -> Tensor:
    """[n, views, features]: each value, the same less the peers' median, and its habit.

    The habit is a running mean of the client's earlier deviations, which this call extends.
    """
    measured = {name: x for group in GROUPS for name, x in group.measure(round).items()}
    missing = torch.full([len(round.changes)], torch.nan)
    values = torch.stack([measured.get(name, missing).float().cpu() for name in NAMES], dim=1)
    values = values.where(values.isfinite() & ~round.idle[:, None], torch.nan)
    peers = values[round.peers]
    enough = peers.isfinite().sum(dim=0) >= LEAST_PEERS
    usual = peers.nanquantile(0.5, dim=0) if round.has_majority else torch.nan
    deviations = (values - usual).where(enough, torch.nan)

    unseen = torch.zeros(len(NAMES))
    habits = torch.stack([record.get("habit", unseen) for record in round.records])
    extended = habits.lerp(deviations.nan_to_num(0), 1 - KEPT)
    for record, habit in zip(round.records, extended, strict=True):
        record["habit"] = habit.clone()
    return torch.stack([values, deviations, habits], dim=1)
