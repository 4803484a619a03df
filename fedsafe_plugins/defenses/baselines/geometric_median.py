"""The geometric median."""

from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Changes, Needs, Plugin, hookimpl


class GeometricMedian(Plugin):
    """The point z that minimises the sum of a_i |z - u_i|, by smoothed Weiszfeld steps (RFA).

    a_i is examples x trust, and attackers must hold under half of it. Needs 3 replies. z is
    always a mean of the changes, so the steps run on its n weights and the Gram matrix alone.

    Paper: Pillutla et al., Robust Aggregation for Federated Learning, IEEE TSP 2022.
    """

    max_steps: int = Field(default=200, ge=1, description="the most Weiszfeld steps")
    tolerance: float = Field(
        default=1e-6, gt=0, description="the step at which to stop, relative to the median distance"
    )

    @property
    def needs(self) -> Needs:
        return Needs(clients=3, gram=True)

    @hookimpl
    def aggregate(self, changes: Changes, weights: Tensor) -> Tensor:
        gram = changes.gram
        # The usual start, the mean, would let one huge change drag z away for hundreds of steps.
        distances = changes.squared_distances.kthvalue(len(changes) // 2 + 1).values.sqrt()
        # This is also the smoothing: z may come to rest on a change.
        small = max(self.tolerance * float(distances.median()), 1e-30)
        mix = _reweigh(weights, distances, small)
        for _ in range(self.max_steps):
            along = gram @ mix
            distances = (gram.diagonal() - 2 * along + mix @ along).clamp_(min=0).sqrt_()
            before, mix = mix, _reweigh(weights, distances, small)
            step = mix - before
            if float(step @ gram @ step) <= small**2:
                break
        return changes.weighted_sum(mix)


def _reweigh(weights: Tensor, distances: Tensor, smallest: float) -> Tensor:
    pulls = weights / distances.clamp(min=smallest)
    return pulls / pulls.sum()
