"""Residual-based reweighting."""

import math

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Aggregate, Changes, Needs, Plugin, hookimpl
from fedsafe_plugins.defenses.common import score_shares
from fedsafe_plugins.kernels import median, on_one_core, ranks_of, repeated_median_slope, sort_rows


class Residual(Plugin):
    """Fit a robust line through each coordinate's sorted values, and trust what lies near it.

    As in the authors' code, a value with a confidence under `min_confidence` moves onto the
    line, and a client weighs the square of its summed confidences, each coordinate counting by
    their standard deviation there. Needs 4 replies, as with 3 every confidence is 1. Ignores
    example counts. Its time grows with the square of the number of clients.

    Paper: Fu et al., Attack-Resistant Federated Learning with Residual-based Reweighting, 2019.
    """

    width: float = Field(default=2.0, gt=0, description="lambda: the band of full confidence")
    min_confidence: float = Field(
        default=0.1, ge=0, le=1, description="delta: values with less are corrected"
    )

    @property
    def needs(self) -> Needs:
        return Needs(clients=4)

    @hookimpl
    def aggregate(self, changes: Changes) -> Aggregate:
        # The corrected values of all clients are too many to keep until the weights are known.
        # The costly part of them, the slope, is kept, and the rest is computed twice.
        slopes = changes.layout.empty(changes.layout.size)

        def summed_confidence(columns: slice, block: Tensor) -> Tensor:
            with on_one_core(block):
                slopes[columns] = repeated_median_slope(sort_rows(block.clone()))
                _, confidence = self._judge(block, slopes[columns])
                squares = (confidence - confidence.mean(dim=0)).square_()
                return confidence @ (squares.sum(dim=0) / (len(block) - 1)).sqrt()

        totals = changes.total(summed_confidence)
        shares = totals.square() if totals.any() else torch.ones_like(totals)
        shares /= shares.sum()
        factors = shares.to(slopes)
        change = torch.empty_like(slopes)
        for columns, block in changes.blocks():
            with on_one_core(block):
                line, confidence = self._judge(block, slopes[columns])
                change[columns] = factors @ line.where(confidence < self.min_confidence, block)
        return Aggregate(change, score_shares(changes.ids, shares, totals, "confidence"))

    def _judge(self, values: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """Where the line puts each value, and the confidence in each."""
        n = len(values)
        ranks = ranks_of(values).sub_((n - 1) / 2)
        line = median(values.clone()).addcmul(slope, ranks)
        residuals = (values - line).abs_()
        # With one more value above them all, the median is that of all but the smallest.
        padded = torch.nn.functional.pad(residuals, (0, 0, 0, 1), value=math.inf)
        scale = 1.4826 * (1 + 5 / (n - 1)) * median(padded) + 1e-7
        leverage = ranks.square_().div_(n * (n**2 - 1) / 12).add_(1 / n)
        band = (1 - leverage).sqrt_().mul_(self.width * math.sqrt(2 / n) * scale)
        return line, band.div_(residuals).clamp_(max=1)
