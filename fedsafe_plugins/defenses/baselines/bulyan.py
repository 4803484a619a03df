"""Bulyan."""

from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Aggregate, Changes, Needs, Plugin, Score, hookimpl
from fedsafe_plugins.defenses.common import tolerated_attackers
from fedsafe_plugins.kernels import mean_around_median


class Bulyan(Plugin):
    """Pick n - 2f changes by Krum, then average the n - 4f nearest each coordinate's median.

    Krum runs anew for every pick, on the changes not yet picked, and counts at least one
    neighbour. Ties go to the lower id, and then to the lower value. Needs n >= 4f + 3 replies,
    f being `malicious`. Ignores example counts.

    Paper: El Mhamdi et al., The Hidden Vulnerability of Distributed Learning in Byzantium,
    ICML 2018.
    """

    malicious: int | None = Field(
        default=None, ge=0, description="attackers a round; None: as many as the round tolerates"
    )

    @property
    def needs(self) -> Needs:
        return Needs(
            clients=4 * (1 if self.malicious is None else self.malicious) + 3, fewest=3, gram=True
        )

    @hookimpl
    def aggregate(self, changes: Changes) -> Aggregate:
        n = len(changes)
        f = tolerated_attackers(self.malicious, (n - 3) // 4)
        left_out = _never_picked(changes.squared_distances, f)
        picked = changes.select([i for i in range(n) if i not in left_out])
        refusal = Score(0, f"not among the {len(picked)} of {n} that Krum picked in turn")
        return Aggregate(
            picked.per_coordinate(lambda block: mean_around_median(block, n - 4 * f)),
            {id_: refusal if i in left_out else Score(1) for i, id_ in enumerate(changes.ids)},
        )


def _never_picked(squared_distances: Tensor, f: int) -> set[int]:
    pool = list(range(len(squared_distances))) if f else []
    # Each row is sorted once. A pick then takes out its own row, and its entry in every other.
    nearest_first, whose = (part.numpy() for part in squared_distances.sort())
    while (size := len(pool)) > 2 * f:
        # The nearest of all is the client itself, at distance 0.
        pick = nearest_first[:, : 1 + max(1, size - f - 2)].sum(axis=1).argmin()
        stays = whose != pool.pop(pick)
        stays[pick] = False
        nearest_first, whose = (x[stays].reshape(size - 1, -1) for x in (nearest_first, whose))
    return set(pool)
