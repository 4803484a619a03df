"""Tuned numerical kernels, kept apart so that each rule reads like its formula."""

import torch
from torch import Tensor


def middle_mean(block: Tensor, cut: int) -> Tensor:
    """Per column, the mean of what is left without the `cut` smallest and largest values."""
    return block.sort(dim=0).values[cut : len(block) - cut].mean(dim=0)


def median(block: Tensor) -> Tensor:
    """Per column, the middle value, or the mean of the middle two. May overwrite `block`."""
    return middle_mean(block, (len(block) - 1) // 2)


def sort_rows(block: Tensor) -> Tensor:
    """Sort each column. May overwrite `block`."""
    return block.sort(dim=0).values


def mean_around_median(block: Tensor, count: int) -> Tensor:
    """Per column, the mean of the `count` values nearest the median; of two as near, the lower."""
    rows = block.sort(dim=0).values
    twice_median = rows[(len(rows) - 1) // 2] + rows[len(rows) // 2]
    # The nearest values are a window of the sorted ones. Slide it up for as long as the value
    # that enters is nearer than the one that leaves, whose slot it takes.
    window = rows[:count].clone()
    for leaving in range(len(rows) - count):
        entering = rows[leaving + count]
        nearer = rows[leaving] + entering < twice_median
        window[leaving % count] = entering.where(nearer, window[leaving % count])
    return window.mean(dim=0)


def squared_norms(block: Tensor) -> Tensor:
    """Per row, the sum of squares."""
    return torch.linalg.vector_norm(block, dim=1).square()


def repeated_median_slope(values: Tensor) -> Tensor:
    """Per column, the median over i of the median over j != i of (y_j - y_i) / (j - i)."""
    n = len(values)
    ranks = torch.arange(n, device=values.device)
    medians = torch.empty_like(values)
    for i in range(n):
        others = torch.cat([ranks[:i], ranks[i + 1 :]])
        slopes = values.index_select(0, others).sub_(values[i]).div_((others - i)[:, None])
        medians[i] = median(slopes)
    return median(medians)
