"""Multi-Metrics."""

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Changes, Needs, Plugin, Round, Score, Scores, hookimpl

# The distances come from 32-bit sums, so a relative spread under this is only rounding.
_ROUNDING = 1e-6


class MultiMetrics(Plugin):
    """Keep the share of clients that is nearest the others by three distances at once.

    For client i's model w_i, the vector x_i holds three sums over the other clients j: of
    (1 - cos(w_i, w_j))^2, of the Manhattan distance between w_i and w_j, and of the difference
    between their lengths. Its score is x_i' C^-1 x_i, where C is the covariance of the round's
    vectors. The floor(`keep` x n) lowest scores are kept, and all other clients are excluded, the
    honest ones too. Ties go to the lower id. Needs 4 replies and an honest majority. Its time
    grows with the square of the number of clients.

    These are the distances of the authors' code, which compares whole models in pairs. Unlike that
    code, it keeps at least one client, and uses a pseudo-inverse if C is singular.

    Paper: Huang et al., Multi-metrics Adaptively Identifies Backdoors in Federated Learning,
    ICCV 2023.
    """

    keep: float = Field(default=0.3, gt=0, le=1, description="p: the share of replies to keep")

    @property
    def needs(self) -> Needs:
        return Needs(clients=4, gram=True)

    @hookimpl
    def score_clients(self, round: Round, changes: Changes) -> Scores:
        n = len(changes)
        kept = max(1, int(self.keep * n + 1e-9))
        distances = _summed_distances(changes, changes.layout.flatten(round.global_state))
        ranked, order = (part.tolist() for part in _whitened_squares(distances).sort(stable=True))
        scores = {}
        for rank, i in enumerate(order):
            reason = f"it ranks {rank + 1} of {n} by closeness to the others, and {kept} can stay"
            scores[changes.ids[i]] = Score(
                float(rank < kept), "" if rank < kept else reason, ranked[rank], ranked[kept - 1]
            )
        return scores


def _summed_distances(changes: Changes, model: Tensor) -> Tensor:
    """[n, 3]: each client's cosine, Manhattan and length distances, summed over the others."""
    squares = float(model.norm()) ** 2 + 2 * changes.dot(model) + changes.gram.diagonal()
    lengths = squares.clamp(min=0).sqrt()
    gaps, products = (lengths[:, None] - lengths).abs(), lengths.outer(lengths)
    # Whole models are nearly parallel. The law of cosines gives 1 - cos without cancellation.
    angles = ((changes.squared_distances - gaps.square()) / (2 * products)).where(products > 0, 1.0)
    angles = angles.clamp(0, 2).fill_diagonal_(0)
    manhattan = changes.total(lambda _, block: torch.cdist(block, block, p=1))
    return torch.stack([angles.square(), manhattan, gaps], dim=1).sum(dim=2)


def _whitened_squares(rows: Tensor) -> Tensor:
    """x' C^-1 x for each row x. As in the authors' code, the mean is not subtracted from x."""
    spreads = rows.std(dim=0)
    # The columns differ by many orders of magnitude, and the result doesn't depend on their units.
    rows = (rows / spreads).where(spreads > _ROUNDING * rows.mean(dim=0), 0.0)
    inverse = torch.linalg.pinv(rows.T.cov(), rtol=_ROUNDING**2, hermitian=True)
    squares: Tensor = (rows @ inverse * rows).sum(dim=1)
    return squares
