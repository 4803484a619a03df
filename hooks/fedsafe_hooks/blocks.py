"""Reading many clients' changes in cache-sized blocks, with no stacked copy of them all."""

import platform
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedsafe_hooks.layout import Layout

CPU_BLOCK_VALUES = 1 << 22
CPU_BLOCK_COLUMNS = 1 << 17
# Kernel launches cost more than cache misses on an accelerator.
DEVICE_BLOCK_VALUES = 1 << 25
# From this size on, a call for each client costs less than a second copy of its values.
LARGE_TENSOR = 1 << 14
GRAM_TILE = 64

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
        with torch.no_grad():
            for segment, part in zip(segments, block.split_with_sizes(sizes, 1), strict=True):
                _subtract(segment, part)
        yield slice(start, start + sum(sizes)), block
        start += sum(sizes)


def lower_gram(block: Tensor) -> Tensor:
    """`block @ block.T`, of which only the diagonal and what lies below it count."""
    n, width = block.shape
    if not (_ONEDNN and block.is_cpu and block.dtype == torch.float32 and n > 8 and width > 1024):
        return block @ block.T
    gram = block.new_zeros(n, n)
    for i in range(0, n, GRAM_TILE):
        gram[i:, i : i + GRAM_TILE] = torch.ops.mkldnn._linear_pointwise(
            block[i:], block[i : i + GRAM_TILE], None, "none", [], ""
        )
    return gram


def _block_width(layout: Layout, n: int) -> int:
    if layout.device.type == "cpu":
        fitting = min(CPU_BLOCK_COLUMNS, CPU_BLOCK_VALUES // n)
    else:
        fitting = DEVICE_BLOCK_VALUES // n
    # A block stays a small part of a large round, and its rows start on cache lines.
    return -(-min(fitting, max(layout.size // 15, 1 << 15)) // 64) * 64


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
            for start in range(0, size, width):
                parts = [tensor[start : start + width] for tensor in flat]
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
