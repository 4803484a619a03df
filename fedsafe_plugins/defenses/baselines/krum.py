"""Krum and Multi-Krum."""

from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Changes, Needs, Plugin, Scores, hookimpl
from fedsafe_plugins.defenses.common import keep_lowest, tolerated_attackers


def krum_scores(squared_distances: Tensor, neighbours: int) -> Tensor:
    """For each client, the sum of the squared distances to its nearest others."""
    # The nearest of all is the client itself, at distance 0.
    return squared_distances.topk(neighbours + 1, largest=False).values.sum(dim=1)


class Krum(Plugin):
    """Keep the one change closest to its n - f - 2 nearest others, in squared distance.

    Needs n > 2f + 2 replies, f being `malicious`. Ties go to the lower id. Every other client
    is excluded, the honest ones too. Ignores example counts.

    Paper: Blanchard et al., Machine Learning with Adversaries, NeurIPS 2017.
    """

    malicious: int | None = Field(
        default=None, ge=0, description="attackers a round; None: as many as the round tolerates"
    )

    @property
    def needs(self) -> Needs:
        return Needs(
            clients=2 * (1 if self.malicious is None else self.malicious) + 3, fewest=3, gram=True
        )

    @hookimpl
    def score_clients(self, changes: Changes) -> Scores:
        n = len(changes)
        f = tolerated_attackers(self.malicious, (n - 3) // 2)
        scores = krum_scores(changes.squared_distances, n - f - 2)
        return keep_lowest(changes.ids, scores, self._kept(n, f), "closeness")

    def _kept(self, n: int, f: int) -> int:
        return 1


class MultiKrum(Krum):
    """Keep the `keep` changes with the lowest Krum scores, all ranked in one pass.

    Needs n > 2f + 2 replies. The mean that follows uses example counts.

    Paper: Blanchard et al., Machine Learning with Adversaries, NeurIPS 2017.
    """

    keep: int | None = Field(default=None, ge=1, description="at most, and by default, n - f")

    def _kept(self, n: int, f: int) -> int:
        return min(self.keep or n, n - f)
