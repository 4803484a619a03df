"""Norm clipping."""

from pydantic import Field

from fedsafe_hooks import Changes, Needs, Plugin, hookimpl
from fedsafe_plugins.defenses.common import clip_factors


class NormClip(Plugin):
    """Scale each change u by min(1, max_norm / |u|). Accuses nobody.

    Without `max_norm` the bound is the round's median norm, which needs 3 replies. The mean
    that follows uses example counts.

    Paper: Sun et al., Can You Really Backdoor Federated Learning?, 2019.
    """

    max_norm: float | None = Field(default=None, gt=0, description="None: the round's median")

    @property
    def needs(self) -> Needs:
        return Needs(clients=1 if self.max_norm else 3)

    @hookimpl
    def pre_aggregate(self, changes: Changes) -> Changes:
        bound = self.max_norm or changes.norms.quantile(0.5)
        return changes.scaled(clip_factors(changes.norms, bound))
