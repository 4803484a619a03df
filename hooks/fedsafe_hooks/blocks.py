"""Reading many clients' changes in cache-sized blocks, with no stacked copy of them all."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedsafe_hooks.layout import Layout

CPU_BLOCK_VALUES = 1 << 21
CPU_BLOCK_COLUMNS = 1 << 16
# Kernel launches cost more than cache misses on an accelerator.
DEVICE_BLOCK_VALUES = 1 << 25


def read_blocks(layout: Layout, rows: Sequence[Sequence[Tensor]]) -> Iterator[tuple[slice, Tensor]]:
    """Yield `(columns, rows[:, columns] - global)`. Each row is a client's `layout.pieces`."""
    n = len(rows)
    if layout.device.type == "cpu":
        width = min(CPU_BLOCK_COLUMNS, CPU_BLOCK_VALUES // n)
    else:
        width = DEVICE_BLOCK_VALUES // n
    buffer = layout.empty((n + 1) * min(width, layout.size))
    # The global state rides along as the last row, so that one call gathers and converts all.
    rows = [*rows, layout.pieces(layout.global_state)]
    start = 0
    for size, pieces in _gather(layout.sizes, rows, width):
        block = torch.cat(pieces, out=buffer[: (n + 1) * size]).view(n + 1, size)
        yield slice(start, start + size), block[:n].sub_(block[n])
        start += size


def _gather(
    sizes: Sequence[int], rows: Sequence[Sequence[Tensor]], width: int
) -> Iterator[tuple[int, list[Tensor]]]:
    """Group small tensors and cut large ones into runs of at most `width` columns."""
    first = 0
    while first < len(sizes):
        end, total = first + 1, sizes[first]
        while end < len(sizes) and total + sizes[end] <= width:
            total += sizes[end]
            end += 1
        if total > width:
            for start in range(0, total, width):
                yield min(width, total - start), [row[first][start : start + width] for row in rows]
        elif total:
            yield total, [piece for row in rows for piece in row[first:end]]
        first = end
