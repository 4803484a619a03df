"""FoolsGold."""

import torch
from torch import Tensor

from fedsafe_hooks import (
    FLAG_BELOW,
    Changes,
    ClientUpdate,
    Layout,
    Memory,
    Needs,
    Plugin,
    Score,
    Scores,
    hookimpl,
)
from fedsafe_plugins.defenses.common import recall
from fedsafe_plugins.kernels import on_one_core


class FoolsGold(Plugin):
    """Weigh down clients whose summed changes, over all rounds, point the same way.

    The authors' deep-learning variant: all coordinates count alike, with pardoning and the
    logit. The mean that follows is normalised, and uses example counts. It finds colluders: a
    lone attacker keeps its weight. Needs 2 replies and stable ids. Remembers one model a client.

    The authors measure everybody against the most distinct client. Here a client that would lower
    the weights of all less distinct ones is passed over, and then one more if it would lower most
    of them. Those passed over keep weight 1, and are always fewer than half.

    Paper: Fung et al., The Limitations of Federated Learning in Sybil Settings, RAID 2020.
    """

    @property
    def needs(self) -> Needs:
        return Needs(clients=2)

    @hookimpl
    def score_clients(self, changes: Changes, memory: Memory) -> Scores:
        likeness, twins = _pardoned(_extend_histories(changes, memory).cosines).max(dim=1)
        scores = {}
        for id_, weight, cosine, twin in zip(
            changes.ids, _weights(likeness).tolist(), likeness.tolist(), twins.tolist(), strict=True
        ):
            reason = f"its history resembles that of {changes.ids[twin]!r} (cosine {cosine:.2f})"
            scores[id_] = Score(weight, reason if weight < FLAG_BELOW else "", cosine)
        return scores


def _extend_histories(changes: Changes, memory: Memory) -> Changes:
    """Add the round to each client's running sum, and view the sums as changes from zero."""
    histories = []
    for id_ in changes.ids:
        past = memory.clients[id_]
        past["history"] = recall(past.get("history"), changes.layout)
        histories.append(past["history"])
    for columns, block in changes.blocks():
        with on_one_core(block):
            for history, change in zip(histories, block, strict=True):
                history[columns].add_(change)
    return Changes(
        Layout({"history": recall(None, changes.layout)}),
        [ClientUpdate(id_, memory.clients[id_], 1) for id_ in changes.ids],
    )


def _pardoned(cosines: Tensor) -> Tensor:
    """Scale down a client's likeness to those who have closer look-alikes than it has."""
    cosines = cosines.clone().fill_diagonal_(0)
    closest = cosines.amax(dim=1, keepdim=True)
    return cosines * (closest / closest.T).where(closest < closest.T, 1.0)


def _weights(likeness: Tensor) -> Tensor:
    # Equal histories have a cosine of 1 only up to rounding, which the division would magnify.
    trust = (1 - likeness).where(likeness < 1 - 1e-6, 0.0)
    if not trust.any():
        return trust
    return _logit(trust / _scale(trust))


def _scale(trust: Tensor) -> Tensor:
    """The trust that counts as full. Noise is unlike everything, so one client can't decide it."""
    ranked = trust.sort(descending=True).values
    # Only a minority can be passed over, and never in favour of exact copies.
    last = min((len(trust) - 1) // 2, int(trust.count_nonzero()) - 1)
    top = 0
    while top < last and _logit(ranked[top + 1] / ranked[top]) < 1:
        top += 1
    rest = ranked[top:]
    if top < last and (_logit(rest / rest[0]) < 1).sum() > len(rest) / 2:
        top += 1
    return ranked[top]


def _logit(shares: Tensor) -> Tensor:
    return (torch.logit(shares.clamp(max=1)) + 0.5).clamp(0, 1)
