"""The robust learning rate."""

import math

from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Changes, Needs, Plugin, hookimpl
from fedsafe_plugins.models.state import running_statistics


class RobustLearningRate(Plugin):
    """Take the weighted mean, and reverse it in each coordinate on whose sign too few agree.

    A coordinate is reversed if |sum_i sign(u_i)| < `threshold` x n, for n replies. Every reply
    has one vote. Set the threshold above the share of attackers. The more the clients' data
    differ, the more accuracy it costs. It flags nobody, and doesn't bound the size of a change.

    The authors' threshold is a number of clients: 4 of 10, 8 of 40 or 8 of 33 in their code. Here
    it is a share, so that one setting fits any round. As in their code, only parameters are
    reversed, and BatchNorm's running statistics are not. Their optional clipping and noise are
    left out. To clip, list `norm-clip` first.

    Paper: Ozdayi et al., Defending against Backdoors in Federated Learning with Robust Learning
    Rate, AAAI 2021.
    """

    threshold: float = Field(
        default=0.4, gt=0, le=1, description="theta / n: the lead that a sign needs, as a share"
    )

    @property
    def needs(self) -> Needs:
        return Needs(clients=3)

    @hookimpl
    def aggregate(self, changes: Changes, weights: Tensor) -> Tensor:
        layout = changes.layout
        # In floating point, 0.28 x 25 is slightly more than 7.
        lead = math.ceil(round(self.threshold * len(changes), 9))
        agreed = changes.per_coordinate(lambda block: block.sign_().sum(dim=0)).abs_() >= lead
        for key in layout.columns.keys() & running_statistics(layout.global_state):
            agreed[layout.columns[key]] = True
        mean = changes.weighted_sum(weights)
        return mean.where(agreed, -mean)
