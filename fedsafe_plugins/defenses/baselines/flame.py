"""FLAME."""

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Aggregate, Changes, Needs, Plugin, Round, Score, hookimpl
from fedsafe_plugins.defenses.common import clip_factors


class Flame(Plugin):
    """Keep the majority cluster by cosine distance, clip it to S, average, and add noise.

    It clusters changes, not whole models. S is the median norm of all n, and the noise has a
    standard deviation of `noise` x S in each of d coordinates, so its norm grows with the root
    of d. Needs 3 replies and an honest majority. Excludes up to half of a clean round. Ignores
    example counts.

    Paper: Nguyen et al., FLAME: Taming Backdoors in Federated Learning, USENIX Security 2022.
    """

    noise: float = Field(default=0.001, ge=0, description="lambda: the noise relative to S")

    @property
    def needs(self) -> Needs:
        return Needs(clients=3, gram=True)

    @hookimpl
    def aggregate(self, round: Round, changes: Changes) -> Aggregate:
        reach, cut = _reach_to_majority(1 - changes.cosines)
        kept = reach <= cut
        bound = float(changes.norms.quantile(0.5))
        mean = changes.weighted_sum(kept * clip_factors(changes.norms, bound) / kept.sum())
        generator = torch.Generator(mean.device).manual_seed(round.seed)
        change = torch.normal(mean, self.noise * bound, generator=generator)
        reason = f"its direction is outside the cluster of {int(kept.sum())} of {len(changes)}"
        scores = {
            id_: Score(float(distance <= cut), "" if distance <= cut else reason, distance, cut)
            for id_, distance in zip(changes.ids, reach.tolist(), strict=True)
        }
        return Aggregate(change, scores)


def _reach_to_majority(distances: Tensor) -> tuple[Tensor, float]:
    """The longest hop that each client needs to reach a majority, and the least of these.

    With `min_samples` 1 and clusters of over half the clients, HDBSCAN comes down to this: its
    one cluster is the first majority that single linkage forms.
    """
    hops = distances.maximum(distances.T).fill_diagonal_(0)
    for via in range(len(hops)):
        torch.minimum(hops, torch.maximum(hops[:, via, None], hops[via]), out=hops)
    reach = hops.kthvalue(len(hops) // 2 + 1).values
    return reach, float(reach.min())
