"""The size and direction of each group of layers' change, from one pass over the replies."""

import torch
from torch import Tensor

from fedsafe_hooks import Changes
from fedsafe_plugins.defenses.auto.groups import STATISTICS, group_layers
from fedsafe_plugins.kernels import inner_products, on_one_core
from fedsafe_plugins.models.classifier.head import Head

# A cosine between two samples of this many values is right to about 0.02.
SKETCH_VALUES = 2048


class LayerChanges:
    """Reads every change once, which also gives `changes.norms`. Its tensors are on the CPU.

    Running statistics are left out. They follow a client's data, and say nothing of its training.
    """

    def __init__(self, changes: Changes, head: Head | None) -> None:
        groups = group_layers(changes.layout, head)
        # Odd, so that it doesn't keep hitting the same column of a matrix.
        stride = changes.layout.size // SKETCH_VALUES | 1
        read = {name: _read(changes.only(keys), stride) for name, keys in groups.items()}
        if "norms" not in vars(changes):
            changes.norms = torch.stack([x[0].diagonal() for x in read.values()]).sum(dim=0).sqrt()
        if len(read) > 1:
            read.pop(STATISTICS, None)
        products, sketches, squares = zip(*read.values(), strict=True)
        stacked, sampled = torch.stack(products), torch.cat(sketches, dim=1).float().cpu()

        self.grams = stacked[..., :-1]
        """[groups, n, n]: the inner products between the changes, from the first layers on."""
        self.with_weights = stacked[..., -1]
        """[groups, n]: the inner product of each change with the global model's weights."""
        self.weight_squares = torch.tensor(squares, dtype=torch.float64)
        """[groups]: the squared length of those weights."""
        self.lengths = self.grams.diagonal(dim1=1, dim2=2).sum(dim=0).sqrt()
        """[n]: the length of each change."""
        self.sketches, self.weight_sketch = sampled[:-1], sampled[-1]
        """[n, a few] and [a few]: some values of each change, and the weights in those places."""


def _read(changes: Changes, stride: int) -> tuple[Tensor, Tensor, float]:
    """The changes' products with each other and the weights, samples of both, and |weights|^2."""
    weights, samples = changes.layout.flatten(changes.layout.global_state).detach(), []

    def products(columns: slice, block: Tensor) -> Tensor:
        samples.append(block[:, -columns.start % stride :: stride].clone())
        with on_one_core(block):
            return torch.cat([inner_products(block, block), (block @ weights[columns])[:, None]], 1)

    total = changes.total(products)
    sketches = torch.cat([torch.cat(samples, dim=1), weights[None, ::stride]])
    return total, sketches, float(weights.norm()) ** 2
