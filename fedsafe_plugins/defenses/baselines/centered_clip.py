"""Centred clipping."""

from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Changes, Memory, Needs, Plugin, hookimpl
from fedsafe_plugins.defenses.common import clip_factors, recall


class CenteredClip(Plugin):
    """From the last aggregate v, repeat `steps` times: v += the mean of clip(u_i - v, radius).

    v starts at zero. Without `radius` the bound is the median of |u_i - v|, which needs 3
    replies. The mean is weighted by examples x trust. Accuses nobody. Remembers one model.

    Paper: Karimireddy et al., Learning from History for Byzantine Robust Optimization, ICML 2021.
    """

    radius: float | None = Field(default=None, gt=0, description="None: the median distance to v")
    steps: int = Field(default=1, ge=1, description="clipping steps a round")

    @property
    def needs(self) -> Needs:
        return Needs(clients=1 if self.radius else 3)

    @hookimpl
    def aggregate(self, changes: Changes, weights: Tensor, memory: Memory) -> Tensor:
        centre = recall(memory.run.get("centre"), changes.layout)
        for _ in range(self.steps):
            distances = changes.distances(centre)
            pulls = weights * clip_factors(distances, self.radius or distances.quantile(0.5))
            centre = changes.weighted_sum(pulls).add(centre, alpha=1 - float(pulls.sum()))
        memory.run["centre"] = centre
        return centre
