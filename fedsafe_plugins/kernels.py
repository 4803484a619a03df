"""Tuned numerical kernels, kept apart so that each rule reads like its formula."""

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
