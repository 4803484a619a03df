"""Reading many clients' changes in cache-sized blocks, with no stacked copy of them all.

On the CPU the costliest thing is a block moving between cores' caches. So a block is either
narrow and stays on one core, or wide and worked on row by row, which hands each thread the same
columns every time.
"""

import math
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from fedsafe_hooks.layout import Layout

# torch shares an operation among threads only above this many values.
THREAD_GRAIN = 1 << 15
MAX_NARROW = 3 << 14
MAX_WIDE = 1 << 18
CPU_BLOCK_VALUES = 1 << 22
# Kernel launches cost more than cache misses on an accelerator.
DEVICE_BLOCK_VALUES = 1 << 25
# From this size on, a call for each client costs less than a second copy of its values.
LARGE_TENSOR = 1 << 12
GRAM_TILE = 64
# From here on a Gram matrix takes longer than moving its block to other cores.
THREADED_GRAM_ROWS = 48

# torch multiplies through MKL, which leaves half of an AMD core idle. oneDNN doesn't.
_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


class _Segment(NamedTuple):
    """Adjacent columns: some whole small tensors, or a part of a large one."""

    size: int
    small: list[Sequence[Tensor]]
    large: Sequence[Tensor] = ()


def read_blocks(layout: Layout, rows: Sequence[Sequence[Tensor]]) -> Iterator[tuple[slice, Tensor]]:
    """Yield `(columns, rows[:, columns] - global)`. Each row is a client's `layout.tensors`."""
    n = len(rows)
    width = _block_width(layout, n)
    buffer = layout.empty(n * min(width, layout.size))
    start = 0
    # The global state rides along as the last row.
    for segments in _plan(layout, [*rows, layout.tensors(layout.global_state)], width):
        sizes = [segment.size for segment in segments]
        block = buffer[: n * sum(sizes)].view(n, sum(sizes))
        with torch.no_grad(), in_its_cache(block):
            for segment, part in zip(segments, block.split_with_sizes(sizes, 1), strict=True):
                _subtract(segment, part)
        yield slice(start, start + sum(sizes)), block
        start += sum(sizes)


def mean_change(layout: Layout, rows: Sequence[Sequence[Tensor]], shares: Tensor) -> Tensor:
    """`shares @ (rows - global)` for positive shares that sum to 1, with no block in between.

    A running mean of the states takes one operation a value, and is exact where they agree.
    Largest share first, so that a huge row with a tiny share is never rounded away.
    """
    shares, order = shares.sort(descending=True, stable=True)
    steps, factors = (shares / shares.cumsum(0)).tolist()[1:], shares.to(layout.dtype)
    rows = [*(rows[i] for i in order.tolist()), layout.tensors(layout.global_state)]
    result, start = layout.empty(layout.size), 0
    with torch.no_grad():
        for segment in chain.from_iterable(_plan(layout, rows, _block_width(layout, len(shares)))):
            out = result[start : start + segment.size]
            start += segment.size
            if segment.small:
                with in_its_cache(block := layout.empty(len(shares), segment.size)):
                    _subtract(segment, block)
                    out.copy_(factors @ block)
                continue
            first, *others, origin = segment.large
            with in_its_cache(out[None]):
                mean = out.view(origin.shape).copy_(first)
                for tensor, step in zip(others, steps, strict=True):
                    mean.lerp_(tensor if tensor.dtype is out.dtype else tensor.to(out.dtype), step)
                mean.sub_(origin)
    return result


def even_step(size: int, limit: int) -> int:
    """The width that cuts `size` columns into the fewest even parts, each on a cache line."""
    return _aligned(size / math.ceil(size / limit))


def is_wide(block: Tensor) -> bool:
    """Whether threads share each row of a block between them."""
    return block.is_cpu and block.shape[1] > MAX_NARROW and torch.get_num_threads() > 1


@contextmanager
def in_its_cache(block: Tensor) -> Iterator[None]:
    """Keep this thread's work on a narrow block to one core."""
    spreads = block.is_cpu and block.numel() > THREAD_GRAIN and torch.get_num_threads() > 1
    # Unlike `torch.set_num_threads`, this is cheap and leaves other threads alone.
    runtimes = _openmp_runtimes() if spreads and not is_wide(block) else []
    counts = [runtime.get_num_threads() for runtime in runtimes]
    try:
        for runtime in runtimes:
            runtime.set_num_threads(1)
        yield
    finally:
        for runtime, count in zip(runtimes, counts, strict=True):
            runtime.set_num_threads(count)


@cache
def _openmp_runtimes() -> list[Any]:
    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)


def dots(block: Tensor, vector: Tensor) -> Tensor:
    """`block @ vector`."""
    return torch.stack([row.dot(vector) for row in block]) if is_wide(block) else block @ vector


def squared_norms(block: Tensor) -> Tensor:
    """Per row, the sum of squares."""
    if is_wide(block):
        return torch.stack([row.dot(row) for row in block])
    with in_its_cache(block):
        return torch.linalg.vector_norm(block, dim=1).square()


def strips(block: Tensor) -> Sequence[Tensor]:
    """The block in runs of rows, on which an operation leaves each value in its core's cache."""
    return block.split(max(1, THREAD_GRAIN // block.shape[1])) if block.is_cpu else [block]


def lower_gram(block: Tensor) -> Tensor:
    """`block @ block.T`, of which only the diagonal and what lies below it count."""
    n, width = block.shape
    if not (_ONEDNN and block.is_cpu and block.dtype == torch.float32 and n > 8 and width > 1024):
        return block @ block.T
    gram = block.new_zeros(n, n)
    with in_its_cache(block) if n < THREADED_GRAM_ROWS else nullcontext():
        for i in range(0, n, GRAM_TILE):
            gram[i:, i : i + GRAM_TILE] = torch.ops.mkldnn._linear_pointwise(
                block[i:], block[i : i + GRAM_TILE], None, "none", [], ""
            )
    return gram


def _block_width(layout: Layout, n: int) -> int:
    # A block of a large model takes at most an eighth of the memory that the updates do.
    itemsize = layout.global_state[layout.keys[0]].element_size()
    affordable = max(MAX_NARROW, layout.size * itemsize // (8 * layout.dtype.itemsize))
    if layout.device.type != "cpu":
        return _aligned(min(affordable, DEVICE_BLOCK_VALUES // n))
    if sum(size for size in layout.sizes if size > MAX_NARROW) < layout.size / 2:
        return MAX_NARROW
    return _aligned(min(affordable, MAX_WIDE, max(CPU_BLOCK_VALUES // n, 2 * THREAD_GRAIN)))


def _aligned(columns: float) -> int:
    return 64 * math.ceil(columns / 64)


def _plan(layout: Layout, rows: Sequence[Sequence[Tensor]], width: int) -> Iterator[list[_Segment]]:
    """Group small tensors and cut large ones into blocks of at most `width` columns."""
    large = min(LARGE_TENSOR, width) if layout.device.type == "cpu" else width
    segments: list[_Segment] = []
    room = width
    for size, tensors in zip(layout.sizes, zip(*rows, strict=True), strict=True):
        if size > room and segments:
            yield segments
            segments, room = [], width
        if size > width:
            flat = [tensor.ravel() for tensor in tensors]
            step = even_step(size, width)
            for start in range(0, size, step):
                parts = [tensor[start : start + step] for tensor in flat]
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


def _subtract(segment: _Segment, out: Tensor) -> None:
    n = len(out)
    if segment.small:
        stacks = [torch.stack(tensors).reshape(n + 1, -1) for tensors in segment.small]
        stacked = (torch.cat(stacks, dim=1) if len(stacks) > 1 else stacks[0]).to(out.dtype)
        torch.sub(stacked[:n], stacked[n], out=out)
        return
    *tensors, origin = segment.large
    origin = origin.to(out.dtype)
    for tensor, row in zip(tensors, out.view(n, *origin.shape).unbind(), strict=True):
        torch.sub(tensor if tensor.dtype is out.dtype else row.copy_(tensor), origin, out=row)
