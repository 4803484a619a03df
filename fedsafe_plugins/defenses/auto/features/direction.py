"""Which way a change points, compared with the other changes and with the weights."""

import torch
from torch import Tensor

from fedsafe_plugins.defenses.auto.measurements import Measurements, cosines, with_others

FEATURES = [
    "agreement",
    "median_agreement",
    "core_agreement",
    "first_agreement",
    "last_agreement",
    "worst_agreement",
    "likeness",
    "copied",
    "opposite",
    "outward",
    "last_outward",
    "few_peers",
    "few_values",
    "own_likeness",
    "deep_likeness",
]


def measure(round: Measurements) -> dict[str, Tensor]:
    layers, others = round.layers, round.others
    whole = layers.with_weights.sum(dim=0) / layers.lengths / layers.weight_squares.sum().sqrt()
    last = (
        layers.with_weights[-1] / (layers.grams[-1].diagonal() * layers.weight_squares[-1]).sqrt()
    )
    # Among many values, a cosine of 0.05 with the weights is already far from chance.
    features = {"outward": (whole / 0.05).asinh(), "last_outward": (last / 0.05).asinh()}
    features["few_peers"] = torch.full_like(whole, 1 / max(1, int(round.peers.sum())))
    features["few_values"] = torch.full_like(whole, round.changes.layout.size**-0.5)
    if not round.has_majority:
        return features
    grouped = cosines(layers.grams)
    by_group = with_others(grouped, others).T.nan_to_num(0, 0, 0)
    # What is left of each direction without the part that all peers have in common.
    common = round.cosines[:, round.peers].sum(dim=1)
    own = cosines(round.cosines - common.outer(common) / common[round.peers].sum())
    typical = round.cosines.where(others, torch.nan).nanquantile(0.5, dim=1)
    core = others & (typical >= typical[round.peers].nanmedian())
    nearest = (round.cosines - 2 * torch.eye(len(typical))).amax(dim=1)
    return features | {
        "agreement": with_others(round.cosines, others),
        "median_agreement": typical,
        "core_agreement": with_others(round.cosines, core),
        "first_agreement": by_group[:, 0],
        "last_agreement": by_group[:, -1],
        "worst_agreement": (by_group - round.usual(by_group)).amin(dim=1),
        "likeness": nearest.clamp(-0.99, 0.99).atanh(),
        "own_likeness": own.where(others, -1).amax(dim=1),
        "deep_likeness": (grouped[0] - grouped[-1]).where(others, -1).amax(dim=1),
        "copied": round.same.sum(dim=1) > 1,
        "opposite": round.cosines.amin(dim=1).clamp(max=0),
    }
