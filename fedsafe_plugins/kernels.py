"""Tuned numerical kernels, kept apart so that each rule reads like its formula.

Each takes an [n, width] block, works down its columns, and may overwrite it. On the CPU
torch's own sort is over ten times too slow, so NumPy's SIMD loops work on the tensor's memory:
a sorting network over whole rows for few clients, and a sort of the transposed block for many.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_NETWORK_ROWS = 80
# The rows that a network is working on should stay in a core's own cache.
TILE_COLUMNS = 1 << 15

# What a network must deliver at a rank: nothing, a term of a sum, or that very value.
_UNUSED, _SUMMED, _EXACT = range(3)


def sort_rows(block: Tensor) -> Tensor:
    """The block with each column in ascending order."""
    if not _suits_network(block):
        return _sort_columns(block).contiguous()
    result = block.new_empty(block.shape)
    for columns, rows in _run_network(block, 0, _EXACT):
        np.stack(rows, out=result.numpy()[:, columns])
    return result


def middle_mean(block: Tensor, cut: int) -> Tensor:
    """Per column, the mean of what is left without the `cut` smallest and largest values."""
    if not _suits_network(block):
        return _sort_columns(block)[cut : len(block) - cut].mean(dim=0)
    result = block.new_empty(block.shape[1])
    for columns, (total, *rest) in _run_network(block, cut, _SUMMED):
        for row in rest:
            total += row
        np.divide(total, len(rest) + 1, out=result.numpy()[columns])
    return result


def median(block: Tensor) -> Tensor:
    """Per column, the middle value, or the mean of the middle two."""
    return middle_mean(block, (len(block) - 1) // 2)


def mean_around_median(block: Tensor, count: int) -> Tensor:
    """Per column, the mean of the `count` values nearest the median; of two as near, the lower."""
    rows = sort_rows(block)
    spare = len(rows) - count
    twice_median = rows[(len(rows) - 1) // 2] + rows[len(rows) // 2]
    # The nearest values are a window of the sorted ones. It slides up for as long as the value
    # that would enter is nearer than the one that would leave, whose slot it takes.
    slides = rows[:spare] + rows[count:]
    torch.lt(slides, twice_median, out=slides)
    window = rows[:count]
    for start in range(0, spare, count):
        entering = rows[start + count : start + 2 * count]
        # With weights of 0 and 1 this is an exact `where`, and several times as fast.
        window[: len(entering)].lerp_(entering, slides[start : start + count])
    return window.mean(dim=0)


def repeated_median_slope(values: Tensor) -> Tensor:
    """Per column, the median over i of the median over j != i of (y_j - y_i) / (j - i).

    Leaves `values` as they are.
    """
    n = len(values)
    ranks = torch.arange(n, dtype=values.dtype, device=values.device)[:, None]
    medians, slopes = values.new_empty(values.shape), values.new_empty(values[1:].shape)
    for i in range(n):
        torch.sub(values[:i], values[i], out=slopes[:i]).div_(ranks[:i] - i)
        torch.sub(values[i + 1 :], values[i], out=slopes[i:]).div_(ranks[i + 1 :] - i)
        medians[i] = median(slopes)
    return median(medians)


def squared_norms(block: Tensor) -> Tensor:
    """Per row, the sum of squares."""
    return torch.linalg.vector_norm(block, dim=1).square()


def _suits_network(block: Tensor) -> bool:
    n, width = block.shape
    return block.is_cpu and n <= MAX_NETWORK_ROWS and width >= 100 * n


def _sort_columns(block: Tensor) -> Tensor:
    if not (block.is_cpu and block.numel()):
        return block.sort(dim=0).values
    n, width = block.shape
    # A channel shuffle is a transposition, and three times as fast as `.T.contiguous()`.
    columns = torch.channel_shuffle(block.reshape(1, n * width, 1, 1), n).view(width, n)
    columns.numpy().sort()
    return columns.T


def _run_network(block: Tensor, cut: int, need: int) -> Iterator[tuple[slice, list[NDArray[Any]]]]:
    """Yield `(columns, their rows of rank cut to n - cut)`, tile by tile."""
    steps, outputs = _program(len(block), cut, need)
    array, width = block.numpy(), block.shape[1]
    tile = -(-width // -(-width // TILE_COLUMNS) // 64) * 64
    spare = block.new_empty(tile).numpy()
    for start in range(0, width, tile):
        columns = slice(start, start + tile)
        rows = [*array[:, columns], spare[: width - start]]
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
