"""Reading many clients' changes in cache-sized blocks, with no stacked copy of them all."""

import math
import platform
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from fedsafe_hooks._cores import THREAD_GRAIN, on_one_core
from fedsafe_hooks.layout import Layout

Rows = Sequence[Sequence[Tensor]]
"""Each client's `layout.tensors`."""

CPU_BLOCK_COLUMNS = 3 << 14
THREADED_COLUMNS = 2 * THREAD_GRAIN
# Kernel launches cost more than cache misses on an accelerator.
DEVICE_BLOCK_VALUES = 1 << 25
# From this size on, a call for each client costs less than a second copy of its values.
LARGE_TENSOR = 1 << 12
# From this many clients on, a Gram matrix takes longer than moving its block to other cores.
THREADED_GRAM_ROWS = 48
GRAM_TILE_ROWS = 64


class _Segment(NamedTuple):
    """Adjacent columns: some whole small tensors, or a large one or a part of it.

    Each is given as every client's, and then the global state's.
    """

    size: int
    small: list[tuple[Tensor, ...]]
    large: Sequence[Tensor] = ()


def read_blocks(
    layout: Layout, rows: Rows, threaded: bool = False
) -> Iterator[tuple[slice, Tensor]]:
    """Yield `(columns, rows[:, columns] - global)`. `threaded` suits a many-threaded reader."""
    n = len(rows)
    width = _block_width(layout, n, threaded)
    buffer = layout.empty(n * min(width, layout.size))
    start = 0
    for segments in _plan(layout, rows, width):
        sizes = [segment.size for segment in segments]
        block = buffer[: n * sum(sizes)].view(n, sum(sizes))
        with torch.no_grad(), on_one_core(block, unless=threaded):
            for segment, part in zip(segments, block.split_with_sizes(sizes, 1), strict=True):
                _subtract(segment, part)
        yield slice(start, start + sum(sizes)), block
        start += sum(sizes)


def mean_change(layout: Layout, rows: Rows, shares: Tensor) -> Tensor:
    """`shares @ (rows - global)` on the CPU, for positive shares that sum to 1.

    A running mean of the states needs no block, and is exact where they agree. The largest share
    comes first, so that a huge row with a tiny share is never rounded away.
    """
    shares, order = shares.sort(descending=True, stable=True)
    steps, factors = (shares / shares.cumsum(0)).tolist()[1:], shares.to(layout.dtype)
    plan = _plan(layout, [rows[i] for i in order.tolist()], CPU_BLOCK_COLUMNS)
    result, start = layout.empty(layout.size), 0
    with torch.no_grad(), on_one_core(result):
        for segment in chain.from_iterable(plan):
            out = result[start : start + segment.size]
            start += segment.size
            if segment.small:
                out.copy_(factors @ _subtract(segment, layout.empty(len(rows), segment.size)))
                continue
            first, *others, origin = segment.large
            mean = out.view(origin.shape).copy_(first)
            for tensor, step in zip(others, steps, strict=True):
                mean.lerp_(tensor if tensor.dtype is out.dtype else tensor.to(out.dtype), step)
            mean.sub_(origin)
    return result


def gram_matrix(layout: Layout, rows: Rows) -> Tensor:
    """The inner products of `rows - global`, exactly symmetric, in float64 on the CPU."""
    n, in_wide_tensors = len(rows), sum(size for size in layout.sizes if size >= THREADED_COLUMNS)
    # Threads that share a wide row each read their own part, so that nothing moves between them.
    threaded = n >= THREADED_GRAM_ROWS or 2 * in_wide_tensors > layout.size
    device = float64_device(layout.device)
    gram = torch.zeros(n, n, dtype=torch.float64, device=device)
    for _, block in read_blocks(layout, rows, threaded):
        with on_one_core(block, unless=threaded):
            for i in range(0, n, GRAM_TILE_ROWS):
                tile = slice(i, i + GRAM_TILE_ROWS)
                gram[i:, tile] += inner_products(block[i:], block[tile], like=block).to(device)
    index = torch.arange(n, device=device)
    return gram.where(index[:, None] >= index, gram.T).cpu()


def float64_device(device: torch.device) -> torch.device:
    """Where to add up a device's results in float64, which Apple's GPUs don't have."""
    return torch.device("cpu") if device.type == "mps" else device


def inner_products(left: Tensor, right: Tensor, like: Tensor | None = None) -> Tensor:
    """`left @ right.T`. Parts of one block name it as `like`, so that all round alike."""
    like = left if like is None else like
    # oneDNN compiles a kernel for each shape, which a small block doesn't repay.
    large = len(like) > 8 and like.numel() > 1 << 14
    if large and left.is_cpu and left.dtype is torch.float32 and _onednn_works():
        return _onednn_products(left, right)
    return left @ right.T


def squared_norms(block: Tensor, centre: Tensor | None = None) -> Tensor:
    """Per row, the sum of squares. A `centre` is first subtracted, in place."""
    with on_one_core(block):
        return torch.linalg.vector_norm(block if centre is None else block.sub_(centre), dim=1) ** 2


def even_step(size: int, limit: int) -> int:
    """The width that cuts `size` columns into the fewest even parts, each on a cache line."""
    return min(limit, 64 * math.ceil(size / math.ceil(size / limit) / 64))


def _onednn_products(left: Tensor, right: Tensor) -> Tensor:
    # torch multiplies through MKL, which is half as fast as oneDNN on AMD's processors.
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


@cache
def _onednn_works() -> bool:
    """The operator is private, so any release of torch may drop it or change what it does."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    rows = torch.arange(-6, 6, dtype=torch.float32, device="cpu").view(3, 4)
    try:
        return torch.equal(_onednn_products(rows, rows[1:]), rows @ rows[1:].T)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _block_width(layout: Layout, n: int, threaded: bool) -> int:
    # A block of a large model takes at most an eighth of the memory that 16-bit updates do.
    affordable = max(CPU_BLOCK_COLUMNS, layout.size // 15)
    if layout.device.type != "cpu":
        return min(affordable, DEVICE_BLOCK_VALUES // n)
    return min(affordable, THREADED_COLUMNS) if threaded else CPU_BLOCK_COLUMNS


def _plan(layout: Layout, rows: Rows, width: int) -> Iterator[list[_Segment]]:
    """Group small tensors and cut large ones into blocks of at most `width` columns."""
    large = LARGE_TENSOR if layout.device.type == "cpu" else width
    segments: list[_Segment] = []
    room = width
    by_key = zip(*rows, layout.tensors(layout.global_state), strict=True)
    for size, tensors in zip(layout.sizes, by_key, strict=True):
        if size > room and segments:
            yield segments
            segments, room = [], width
        if size > width:
            step = even_step(size, width)
            for parts in zip(*(tensor.ravel().split(step) for tensor in tensors), strict=True):
                yield [_Segment(len(parts[0]), [], parts)]
            continue
        if size >= large:
            segments.append(_Segment(size, [], tensors))
        elif segments and segments[-1].small:
            run = segments.pop()
            run.small.append(tensors)
            segments.append(_Segment(run.size + size, run.small))
        elif size:
            segments.append(_Segment(size, [tensors]))
        room -= size
    if segments:
        yield segments


def _subtract(segment: _Segment, out: Tensor) -> Tensor:
    n = len(out)
    if segment.small:
        stacks = [torch.stack(tensors).reshape(n + 1, -1) for tensors in segment.small]
        stacked = (torch.cat(stacks, dim=1) if len(stacks) > 1 else stacks[0]).to(out.dtype)
        return torch.sub(stacked[:n], stacked[n], out=out)
    *tensors, origin = segment.large
    origin = origin.to(out.dtype)
    for tensor, row in zip(tensors, out.view(n, *origin.shape).unbind(), strict=True):
        torch.sub(tensor if tensor.dtype is out.dtype else row.copy_(tensor), origin, out=row)
    return out
