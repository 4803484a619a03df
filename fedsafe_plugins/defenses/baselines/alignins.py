"""AlignIns."""

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Changes, Needs, Plugin, Round, Score, Scores, hookimpl
from fedsafe_plugins.defenses.common import clip_factors

# Both measures lie within [-1, 1], so a smaller spread is only rounding.
_LEAST_SPREAD = 1e-7
_MEASURES = ("cosine to the global model", "agreement with the majority's signs")


class AlignIns(Plugin):
    """Exclude changes whose direction or signs are unusual, and clip the rest.

    Each change u has two measures. One is cos(u, w), where w is the global model. The other is
    the share of its `top` largest coordinates whose sign equals sign(sum_j sign(u_j)). A client is
    excluded if |x - median(x)| / std(x) reaches the radius in either measure. The others are
    clipped to their median length, which is the lower one of an even number. Needs 3 replies and
    an honest majority. It often excludes half of a clean round.

    It departs from the authors' code in three ways. Coordinates that tie for the last of the top
    places share them equally. A measure on which all clients agree excludes nobody. If nobody
    passes, the least unusual client is kept, so that one reply can't stall the run.

    Paper: Xu et al., Detecting Backdoor Attacks in Federated Learning via Direction Alignment
    Inspection, CVPR 2025.
    """

    top: float = Field(default=0.3, gt=0, le=1, description="the share of coordinates to compare")
    cosine_radius: float = Field(default=1.0, gt=0, description="lambda_c, in standard deviations")
    sign_radius: float = Field(default=1.0, gt=0, description="lambda_s, in standard deviations")

    @property
    def needs(self) -> Needs:
        return Needs(clients=3)

    @hookimpl
    def score_clients(self, round: Round, changes: Changes) -> Scores:
        model = changes.layout.flatten(round.global_state)
        lengths = changes.norms * float(model.norm())
        cosines = (changes.dot(model) / lengths).where(lengths > 0, 0.0)
        measures = torch.stack([cosines, self._sign_agreement(changes)], dim=1)
        spreads = measures.std(dim=0, correction=0).clamp(min=_LEAST_SPREAD)
        deviations = (measures - measures.quantile(0.5, dim=0)).abs() / spreads
        radii = (self.cosine_radius, self.sign_radius)
        excess, worst = (deviations / deviations.new_tensor(radii)).max(dim=1)
        kept = excess < 1
        kept[excess.argmin()] = True
        scores = {}
        for i, (id_, measure) in enumerate(zip(changes.ids, worst.tolist(), strict=True)):
            value = float(deviations[i, measure])
            reason = f"its {_MEASURES[measure]} is {value:.2f} standard deviations from the median"
            scores[id_] = Score(float(kept[i]), "" if kept[i] else reason, value, radii[measure])
        return scores

    @hookimpl
    def pre_aggregate(self, changes: Changes) -> Changes:
        return changes.scaled(clip_factors(changes.norms, changes.norms.median()))

    def _sign_agreement(self, changes: Changes) -> Tensor:
        majority = changes.per_coordinate(lambda block: block.sign_().sum(dim=0).sign_())
        count = max(1, int(self.top * changes.layout.size))
        shares = []
        for row in map(changes.row, range(len(changes))):
            agrees, sizes = row.sign() == majority, row.abs()
            cut = sizes.topk(count, sorted=False).values.min()
            above, tied = sizes > cut, sizes == cut
            part_of_tied = (count - int(above.sum())) / int(tied.sum())
            agreeing = int((agrees & above).sum()) + part_of_tied * int((agrees & tied).sum())
            shares.append(agreeing / count)
        return torch.tensor(shares, dtype=torch.float64)
