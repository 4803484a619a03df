"""Nearest-neighbour mixing."""

import torch
from pydantic import Field

from fedsafe_hooks import Changes, Needs, Plugin, hookimpl
from fedsafe_plugins.defenses.common import tolerated_attackers


class NearestNeighbourMixing(Plugin):
    """Replace each change by the plain mean of its n - f nearest, itself included.

    List a robust rule after it: an attacker's own row still holds its change. Needs n > 2f
    replies, f being `malicious`. Ties go to the lower id. Ignores example counts, and accuses
    nobody.

    Paper: Allouah et al., Fixing by Mixing, AISTATS 2023.
    """

    malicious: int | None = Field(
        default=None, ge=0, description="attackers a round; None: as many as the round tolerates"
    )

    @property
    def needs(self) -> Needs:
        return Needs(
            clients=2 * (1 if self.malicious is None else self.malicious) + 1, fewest=1, gram=True
        )

    @hookimpl
    def pre_aggregate(self, changes: Changes) -> Changes:
        n = len(changes)
        f = tolerated_attackers(self.malicious, (n - 1) // 2)
        nearest = changes.squared_distances.argsort(dim=1, stable=True)[:, : n - f]
        matrix = torch.zeros(n, n, dtype=torch.float64).scatter_(1, nearest, 1 / (n - f))
        return changes.mixed(matrix)
