"""The models, and rounds of random updates to them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

Shapes = list[tuple[int, ...]]


def _resnet110() -> Shapes:
    """The CIFAR ResNet. () stands for a batch norm's integer counter."""
    widths = [3, *[16] * 37, *[32] * 36, *[64] * 36]
    shapes: Shapes = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        shapes += [(outputs, inputs, 3, 3), *[(outputs,)] * 4, ()]
    return [*shapes, (10, 64), (10,)]


MODELS: dict[str, Shapes] = {
    "tiny": [(30, 64), (30,), (10, 30), (10,)],
    # Rank 8 on the query and value projections of Llama 3.1 8B.
    "lora": [(8, 4096), (4096, 8), (8, 4096), (1024, 8)] * 32,
    "resnet": _resnet110(),
    "flat-1m": [(1_000_003,)],
    "flat-10m": [(10_000_030,)],
}


def values_in(model: str) -> int:
    return sum(math.prod(shape) for shape in MODELS[model] if shape)


@dataclass(frozen=True)
class Round:
    start: dict[str, Tensor]
    states: list[dict[str, Tensor]]

    @property
    def malicious(self) -> int:
        return len(self.states) // 5


def make_round(model: str, clients: int, dtype: torch.dtype) -> Round:
    """Changes share a direction, as honest ones do, and differ in length."""
    torch.manual_seed(0)
    start, states = {}, [{} for _ in range(clients)]
    for number, shape in enumerate(MODELS[model]):
        weights = torch.randn(shape) if shape else torch.tensor(100)
        trend = weights + 0.01 * torch.randn(shape)
        start[f"t{number}"] = weights.to(dtype) if shape else weights
        for i, state in enumerate(states):
            trained = torch.randn(shape).mul_(0.03 * (1 + i / clients)).add_(trend)
            state[f"t{number}"] = trained.to(dtype) if shape else weights + i
    return Round(start, states)
