"""Tuned numerical kernels, kept apart so that each rule reads like its formula.

Each takes an [n, width] block and may overwrite it. On the CPU torch's own sort is over ten times
too slow. Few clients go through a sorting network of whole rows, and many through NumPy's SIMD
sort. NumPy works on the tensor's own memory; on any other device all of it is torch.
"""

from collections.abc import Iterator
from functools import lru_cache, reduce
from operator import iadd
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsafe_hooks._blocks import even_step, float64_device, inner_products, squared_norms
from fedsafe_hooks._cores import on_one_core

__all__ = [
    "flipped_squares",
    "float64_device",
    "inner_products",
    "mean_around_median",
    "median",
    "middle_mean",
    "on_one_core",
    "ranks_of",
    "repeated_median_slope",
    "sort_rows",
]

MAX_NETWORK_ROWS = 80
# The rows being worked on should stay in a core's own cache.
NETWORK_TILE_COLUMNS = 1 << 15
SORT_TILE_VALUES = 1 << 17

# What a network must deliver at a rank: nothing, a term of a sum, or that very value.
_UNUSED, _SUMMED, _EXACT = range(3)


def sort_rows(block: Tensor) -> Tensor:
    """The block with each column in ascending order."""
    if not block.is_cpu:
        return block.sort(dim=0).values
    result = block.new_empty(block.shape)
    if not _suits_network(block):
        for columns, tile in _sorted_tiles(block):
            result.numpy()[:, columns] = tile
        return result
    for columns, rows in _run_network(block, 0, _EXACT):
        np.stack(rows, out=result.numpy()[:, columns])
    return result


def middle_mean(block: Tensor, cut: int) -> Tensor:
    """Per column, the mean of what is left without the `cut` smallest and largest values."""
    n, width = block.shape
    if not block.is_cpu:
        return sort_rows(block)[cut : n - cut].mean(dim=0)
    result, count = block.new_empty(width), n - 2 * cut
    if not _suits_network(block):
        for columns, tile in _sorted_tiles(block):
            result.numpy()[columns] = np.einsum("ij->j", tile[cut : n - cut]) / count
        return result
    # Like torch, say nothing of infinities.
    with np.errstate(all="ignore"):
        for columns, rows in _run_network(block, cut, _SUMMED):
            np.divide(reduce(iadd, rows), count, out=result.numpy()[columns])
    return result


def median(block: Tensor) -> Tensor:
    """Per column, the middle value, or the mean of the middle two."""
    return middle_mean(block, (len(block) - 1) // 2)


def mean_around_median(block: Tensor, count: int) -> Tensor:
    """Per column, the mean of the `count` values nearest the median; of two as near, the lower."""
    rows = sort_rows(block)
    # The nearest values are a window of the sorted ones. It slides up for as long as the value
    # that would enter is nearer than the one that would leave, whose slot it takes.
    with on_one_core(block):
        twice_median = rows[(len(rows) - 1) // 2] + rows[len(rows) // 2]
        for leaving in range(len(rows) - count):
            entering = rows[leaving + count]
            slides = rows[leaving] + entering
            torch.lt(slides, twice_median, out=slides)
            # With weights of 0 and 1 this is an exact `where`, and several times as fast.
            rows[leaving % count].lerp_(entering, slides)
        return reduce(Tensor.add_, rows[:count].unbind()) / count


def ranks_of(block: Tensor) -> Tensor:
    """Per column, each value's place in a stable sort, as floats. Leaves `block` as it is."""
    ranks, above = torch.zeros_like(block), torch.empty_like(block)
    with on_one_core(block):
        for i, row in enumerate(block):
            torch.gt(block[:i], row, out=above[:i])
            torch.ge(block[i:], row, out=above[i:])
            ranks += above
        # Each value has counted itself.
        return ranks.sub_(1)


def repeated_median_slope(values: Tensor) -> Tensor:
    """Per column, the median over i of the median over j != i of (y_j - y_i) / (j - i).

    Leaves `values` as they are.
    """
    n = len(values)
    ranks = torch.arange(n, dtype=values.dtype, device=values.device)[:, None]
    medians, slopes = values.new_empty(values.shape), values.new_empty(values[1:].shape)
    with on_one_core(values):
        for i in range(n):
            torch.sub(values[:i], values[i], out=slopes[:i]).div_(ranks[:i] - i)
            torch.sub(values[i + 1 :], values[i], out=slopes[i:]).div_(ranks[i + 1 :] - i)
            medians[i] = median(slopes)
    return median(medians)


def flipped_squares(block: Tensor, signs: Tensor) -> Tensor:
    """Per row, the sum of squares of the values whose sign differs from their column's."""
    with on_one_core(block):
        # A value times its own sign is its magnitude, so just the agreeing ones cancel.
        block.addcmul_((block * signs).clamp_(min=0), signs, value=-1)
    return squared_norms(block)


def _suits_network(block: Tensor) -> bool:
    n, width = block.shape
    return n <= MAX_NETWORK_ROWS and width >= 100 * n


def _sorted_tiles(block: Tensor) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Yield `(columns, those columns sorted)`, tile by tile."""
    n, width = block.shape
    step = max(1, SORT_TILE_VALUES // n)
    for start in range(0, width, step):
        columns = slice(start, start + step)
        rows = torch.from_numpy(np.ascontiguousarray(block.numpy()[:, columns]))
        size = rows.numel()
        # Shuffling the channels of one channels-last pixel is torch's only SIMD transposition.
        pixel = rows.as_strided((1, size, 1, 1), (size, 1, size, size))
        tile = torch.channel_shuffle(pixel, n).numpy().reshape(-1, n)
        tile.sort()
        yield columns, tile.T


def _run_network(block: Tensor, cut: int, need: int) -> Iterator[tuple[slice, list[NDArray[Any]]]]:
    """Yield `(columns, their rows of rank cut to n - cut)`, tile by tile."""
    n, width = block.shape
    steps, outputs = _program(n, cut, need)
    step = even_step(width, NETWORK_TILE_COLUMNS)
    spare = block.new_empty(step).numpy()
    for start in range(0, width, step):
        columns = slice(start, start + step)
        rows = [*block.numpy()[:, columns], spare[: width - start]]
        for operation, left, right, out in steps:
            operation(rows[left], rows[right], out=rows[out])
        yield columns, [rows[i] for i in outputs]


@lru_cache(maxsize=256)
def _program(n: int, cut: int, need: int) -> tuple[list[tuple[np.ufunc, int, int, int]], list[int]]:
    """The min and max steps that the wanted ranks depend on, over n rows and a spare one."""
    pairs: list[tuple[int, int]] = []
    wanted = _merge_sort(list(range(n)), pairs)[cut : n - cut]
    needs = [need if wire in wanted else _UNUSED for wire in range(n)]
    kept = []
    for low, high in reversed(pairs):
        # Two values need no order if both are dropped, or both go into the sum.
        if needs[low] == needs[high] != _EXACT:
            continue
        kept.append((low, high, needs[low], needs[high]))
        needs[low] = needs[high] = _EXACT
    row_of, spare = list(range(n)), n
    steps: list[tuple[np.ufunc, int, int, int]] = []
    for low, high, needs_low, needs_high in reversed(kept):
        left, right = row_of[low], row_of[high]
        if needs_low and needs_high:
            row_of[low], spare = spare, left
        if needs_low:
            steps.append((np.minimum, left, right, row_of[low]))
        if needs_high:
            steps.append((np.maximum, left, right, right))
    return steps, [row_of[wire] for wire in wanted]


def _merge_sort(wires: list[int], pairs: list[tuple[int, int]]) -> list[int]:
    """Batcher's odd-even merge sort: add its comparisons, and return the wires by rank."""
    if len(wires) < 2:
        return wires
    half = len(wires) // 2
    return _merge(_merge_sort(wires[:half], pairs), _merge_sort(wires[half:], pairs), pairs)


def _merge(first: list[int], second: list[int], pairs: list[tuple[int, int]]) -> list[int]:
    if not (first and second):
        return first + second
    if len(first) == len(second) == 1:
        pairs.append((first[0], second[0]))
        return first + second
    least, *evens = _merge(first[::2], second[::2], pairs)
    odds = _merge(first[1::2], second[1::2], pairs)
    joined = list(zip(odds, evens, strict=False))
    pairs.extend(joined)
    rest = odds[len(joined) :] + evens[len(joined) :]
    return [least, *(wire for pair in joined for wire in pair), *rest]
