"""The coordinate-wise median."""

from torch import Tensor

from fedsafe_hooks import Changes, Needs, Plugin, hookimpl
from fedsafe_plugins.kernels import median


class Median(Plugin):
    """Per coordinate, the middle value; for an even count, the mean of the middle two.

    Needs 3 replies, and fewer than half of them malicious. Ignores example counts.

    Paper: Yin et al., Byzantine-Robust Distributed Learning, ICML 2018.
    """

    @property
    def needs(self) -> Needs:
        return Needs(clients=3, fewest=1, per_coordinate=median)

    @hookimpl
    def aggregate(self, changes: Changes) -> Tensor:
        return changes.per_coordinate(median)
