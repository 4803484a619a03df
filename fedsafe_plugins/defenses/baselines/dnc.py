"""Divide-and-conquer (DnC)."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Changes, Needs, Plugin, Round, Score, Scores, hookimpl
from fedsafe_plugins.kernels import float64_device


class DnC(Plugin):
    """Exclude the f changes that lie farthest out along the round's main direction.

    Each pass draws `coordinates` columns, centres them, and squares each row's projection on
    their top singular vector. A client must stay in every pass. The paper's c x f is `malicious`
    here, and needs more replies than that. The mean that follows uses example counts.

    Paper: Shejwalkar and Houmansadr, Manipulating the Byzantine, NDSS 2021.
    """

    malicious: int | None = Field(
        default=None, ge=0, description="clients excluded in each pass; None: just under half"
    )
    coordinates: int = Field(default=10_000, ge=1, description="b: columns drawn for each pass")
    passes: int = Field(default=1, ge=1, description="independent draws a round")

    @property
    def needs(self) -> Needs:
        return Needs(clients=3 if self.malicious is None else max(3, self.malicious + 1))

    @hookimpl
    def score_clients(self, round: Round, changes: Changes) -> Scores:
        n, size = len(changes), changes.layout.size
        keep = n - ((n - 1) // 2 if self.malicious is None else self.malicious)
        # torch would shuffle all the model's columns to draw a few.
        random = np.random.default_rng(round.seed)
        scores: dict[str, Score] = {}
        for _ in range(self.passes):
            columns = torch.as_tensor(random.choice(size, min(self.coordinates, size), False))
            along = _along_main_direction(_sample(changes, columns.sort().values))
            # The order of (along - mean)^2, which a huge mean would round to all the same.
            order = (along * (along - 2 * along.mean())).argsort(stable=True).tolist()
            values = (along - along.mean()).square().tolist()
            for rank, i in enumerate(order):
                reason = f"ranks {rank + 1} of {n} along the main direction; {keep} kept"
                if scores.get(changes.ids[i], Score(1)).weight:
                    scores[changes.ids[i]] = Score(
                        float(rank < keep),
                        "" if rank < keep else reason,
                        values[i],
                        values[order[keep - 1]],
                    )
        return scores


def _sample(changes: Changes, columns: Tensor) -> Tensor:
    """[n, len(columns)]: the changes at some ascending columns."""
    parts = []
    for span, block in changes.blocks():
        inside = columns[(span.start <= columns) & (columns < span.stop)] - span.start
        parts.append(block.index_select(1, inside.to(block.device)))
    return torch.cat(parts, dim=1).to(float64_device(changes.layout.device)).double()


def _along_main_direction(rows: Tensor) -> Tensor:
    centred = rows - rows.mean(dim=0)
    direction = torch.linalg.eigh(centred @ centred.T).eigenvectors[:, -1] @ centred
    return (rows @ torch.nn.functional.normalize(direction, dim=0, eps=1e-300)).cpu()
