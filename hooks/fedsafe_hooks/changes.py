"""The view of a round that every hook shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from fedsafe_hooks._blocks import (
    float64_device,
    gram_matrix,
    mean_change,
    read_blocks,
    squared_norms,
)
from fedsafe_hooks._cores import on_one_core
from fedsafe_hooks.layout import Layout
from fedsafe_hooks.replies import ClientUpdate

T = TypeVar("T")


class Changes:
    """The matrix whose row i is client i's state minus the global state, without building it.

    Rows are in the order of `ids`, columns in that of `layout`. What is as large as a model
    stays on the model's device. What has one entry per client is float64 on the CPU, and is
    computed once however many plugins ask: don't change it in place.
    """

    def __init__(self, layout: Layout, updates: Sequence[ClientUpdate]) -> None:
        self.layout = layout
        self.updates = list(updates)
        self.ids = [update.client_id for update in updates]
        self._last_sum: tuple[Tensor, Tensor] | None = None
        self._precomputed: dict[Callable[[Tensor], Tensor], Tensor] = {}
        self._read: dict[object, Any] = {}

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def norms(self) -> Tensor:
        """[n]: the length of each change."""
        if "gram" in vars(self):
            return self.gram.diagonal().sqrt()
        return self.total(lambda _, block: squared_norms(block)).sqrt()

    @cached_property
    def gram(self) -> Tensor:
        """[n, n]: the inner product of each pair of changes."""
        return gram_matrix(self.layout, self._rows)

    @cached_property
    def squared_distances(self) -> Tensor:
        """[n, n]: the squared distance between each pair of changes."""
        squares = self.gram.diagonal()
        return (squares[:, None] + squares - 2 * self.gram).clamp_(min=0)

    @cached_property
    def cosines(self) -> Tensor:
        """[n, n]: the cosine between each pair of changes; 0 where either is zero."""
        norms = self.gram.diagonal().sqrt()
        return (self.gram / norms.outer(norms)).nan_to_num_(0, 0, 0).clamp_(-1, 1)

    def dot(self, vector: Tensor) -> Tensor:
        """[n]: the inner product of each change with a vector of `layout.size` values."""
        vector = vector.to(self.layout.device, self.layout.dtype)
        return self.total(lambda columns, block: block @ vector[columns])

    def distances(self, vector: Tensor) -> Tensor:
        """[n]: the distance of each change from a vector of `layout.size` values."""
        vector = vector.to(self.layout.device, self.layout.dtype)
        return self.total(lambda columns, block: squared_norms(block, vector[columns])).sqrt()

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield `(columns, [n, width] block)`. A block is scratch memory, reused by the next."""
        return read_blocks(self.layout, self._rows)

    def tensor(self, key: str) -> Tensor:
        """[n, *shape]: every client's change to one tensor."""
        part = self.only([key])
        stacked = part.layout.empty(len(self), part.layout.size)
        for columns, block in part.blocks():
            stacked[:, columns] = block
        return stacked.view(len(self), *self.layout.global_state[key].shape)

    def row(self, index: int) -> Tensor:
        """[size]: one client's change."""
        return self.select([index]).per_coordinate(lambda block: block[0])

    def per_coordinate(self, rule: Callable[[Tensor], Tensor]) -> Tensor:
        """[size]: apply a rule that takes an [n, width] block to [width], and may overwrite it."""
        if self._precomputed and rule in self._precomputed:
            return self._precomputed.pop(rule)
        result = self.layout.empty(self.layout.size)
        for columns, block in self.blocks():
            values = rule(block)
            with on_one_core(block):
                result[columns] = values
        return result

    def precompute(self, rule: Callable[[Tensor], Tensor]) -> None:
        """Compute `norms` and, in the same pass, what `per_coordinate(rule)` will be asked for."""
        squares = []

        def noting_squares(block: Tensor) -> Tensor:
            squares.append(squared_norms(block))
            return rule(block)

        self._precomputed[rule] = self.per_coordinate(noting_squares)
        self.norms = torch.stack(squares).cpu().double().sum(dim=0).sqrt()

    def once(self, read: Callable[[Changes], T]) -> T:
        """`read(self)`, computed at most once for this view."""
        if read not in self._read:
            self._read[read] = read(self)
        return self._read[read]

    def total(self, term: Callable[[slice, Tensor], Tensor]) -> Tensor:
        """The sum of `term(columns, block)` over all blocks, in float64 on the CPU."""
        device = float64_device(self.layout.device)
        terms = (term(columns, block).to(device) for columns, block in self.blocks())
        total = next(terms).double()
        for value in terms:
            total += value
        return total.cpu()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """[size]: the sum of `weights[i]` x change i. Shared, so don't change it in place."""
        weights = weights.cpu().to(torch.float64, copy=True)
        if self._last_sum is None or not torch.equal(self._last_sum[0], weights):
            used = weights.nonzero().flatten().tolist() or [0]
            self._last_sum = weights, self.select(used)._sum(weights[used])
        return self._last_sum[1]

    def select(self, indices: Sequence[int]) -> Changes:
        """A view of some clients, which keeps what is already known of them."""
        indices = list(indices)
        if indices == list(range(len(self))):
            return self
        view = Changes(self.layout, [self.updates[i] for i in indices])
        view._rows = [self._rows[i] for i in indices]
        if "norms" in vars(self):
            view.norms = self.norms[indices]
        if "gram" in vars(self):
            view.gram = self.gram[indices][:, indices]
        return view

    def only(self, keys: Iterable[str]) -> Changes:
        """A view of some tensors, such as one layer's."""
        return Changes(Layout(self.layout.global_state, keys), self.updates)

    def scaled(self, factors: Tensor) -> Changes:
        """A view in which change i is multiplied by `factors[i]`."""
        return self.mixed(factors.diag())

    def mixed(self, matrix: Tensor) -> Changes:
        """A view in which change i is the sum over j of `matrix[i, j]` x change j."""
        if matrix.shape != (len(self), len(self)) or not matrix.isfinite().all():
            raise ValueError(
                f"{len(self)} changes are scaled or mixed by finite factors, one a row"
            )
        return _Mixed(self, matrix.cpu().double(), self.updates)

    def _sum(self, weights: Tensor) -> Tensor:
        total = float(weights.sum())
        # A mean of states is as precise as a state, and a larger total would magnify its rounding.
        if self.layout.device.type == "cpu" and weights.min() > 0 and total < 2:
            mean = mean_change(self.layout, self._rows, weights / total)
            return mean if math.isclose(total, 1, rel_tol=1e-14) else mean.mul_(total)
        return self.per_coordinate(weights.to(self.layout.device, self.layout.dtype).matmul)

    @cached_property
    def _rows(self) -> list[list[Tensor]]:
        return [self.layout.tensors(update.state) for update in self.updates]


class _Mixed(Changes):
    """`matrix @ source`. Sums and the Gram matrix follow from the source's by linearity."""

    def __init__(self, source: Changes, matrix: Tensor, updates: Sequence[ClientUpdate]) -> None:
        super().__init__(source.layout, updates)
        self._source = source
        self._matrix = matrix
        self._diagonal = torch.equal(matrix, matrix.diagonal().diag())

    @cached_property
    def norms(self) -> Tensor:
        if self._diagonal:
            return self._matrix.diagonal().abs() * self._source.norms
        return self.gram.diagonal().clamp(min=0).sqrt()

    @cached_property
    def gram(self) -> Tensor:
        return self._matrix @ self._source.gram @ self._matrix.T

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        matrix = self._matrix.to(self.layout.device, self.layout.dtype)
        for columns, block in self._source.blocks():
            yield columns, block.mul_(matrix.diag()[:, None]) if self._diagonal else matrix @ block

    def row(self, index: int) -> Tensor:
        return self._source.weighted_sum(self._matrix[index])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self._source.weighted_sum(weights.cpu().double() @ self._matrix)

    def select(self, indices: Sequence[int]) -> Changes:
        return _Mixed(self._source, self._matrix[list(indices)], [self.updates[i] for i in indices])

    def only(self, keys: Iterable[str]) -> Changes:
        return _Mixed(self._source.only(keys), self._matrix, self.updates)
