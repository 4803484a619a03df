"""The coordinate-wise trimmed mean."""

import math

from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Changes, Needs, Plugin, hookimpl
from fedsafe_plugins.kernels import middle_mean


class TrimmedMean(Plugin):
    """Per coordinate, mean(sorted(x)[k : n - k]) with k = max(1, floor(trim x n)).

    Needs 3 replies, and at most k of them malicious. Ignores example counts.

    Paper: Yin et al., Byzantine-Robust Distributed Learning, ICML 2018.
    """

    trim: float = Field(default=0.2, ge=0, lt=0.5, description="share cut from each end")

    @property
    def needs(self) -> Needs:
        return Needs(clients=3, fewest=1, per_coordinate=self._trimmed_mean)

    @hookimpl
    def aggregate(self, changes: Changes) -> Tensor:
        return changes.per_coordinate(self._trimmed_mean)

    def _trimmed_mean(self, block: Tensor) -> Tensor:
        n = len(block)
        # Rounded first, as 0.29 * 100 falls just short of 29.
        cut = min(max(1, math.floor(round(self.trim * n, 9))), (n - 1) // 2)
        return middle_mean(block, cut)
