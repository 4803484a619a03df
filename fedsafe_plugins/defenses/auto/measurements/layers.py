"""The size and direction of each group of layers' change, from one pass over the replies."""

import math

import torch
from torch import Tensor

from fedsafe_hooks import Changes, Memory
from fedsafe_plugins.defenses.auto.measurements.groups import STATISTICS, group_layers
from fedsafe_plugins.kernels import inner_products, on_one_core
from fedsafe_plugins.models.classifier.head import Head

COPY_COSINE = 0.999
# A layer's change below this share of a usual client's whole change can do no harm.
NEGLIGIBLE = 0.05
# A change below this share of a usual one is idle. From about a seventh down, the usual change
# would be flagged for its size if the two were compared.
IDLE = 0.2
SKETCH_VALUES = 1024


class LayerChanges:
    """Reads every change once, which also gives `changes.norms`.

    Tensors are on the CPU, and are [groups, n] unless a comment says otherwise.
    """

    def __init__(self, changes: Changes, head: Head | None) -> None:
        groups = group_layers(changes.layout, head)
        parts = [changes.only(keys) for keys in groups.values()]
        # Odd, so that it doesn't keep hitting the same column of a matrix.
        stride = changes.layout.size // SKETCH_VALUES | 1
        grams, radials, sketches, weights = zip(
            *(_read(part, stride) for part in parts), strict=True
        )
        if "norms" not in vars(changes):
            changes.norms = sum(grams[1:], grams[0]).diagonal().sqrt()
        gram, radial = torch.stack(grams), torch.stack(radials)

        self.names = list(groups)
        self._weights_length = math.hypot(*weights)
        # [n, a few]: some values of each change.
        self.sketches = torch.cat(sketches, dim=1)
        # [groups]: the spread of a cosine between random directions, wide in a small layer.
        self.chance = torch.tensor([part.layout.size for part in parts]).rsqrt()
        # [groups]: running statistics are no gradient steps. Clients with like data agree on them.
        self.trained = torch.tensor([name != STATISTICS for name in groups])
        self.norms = norms = gram.diagonal(dim1=1, dim2=2).sqrt()
        self.negligible = NEGLIGIBLE * norms.norm(dim=0).median()
        # Weight decay moves every client along the weights, which says nothing about its data.
        self.only_decays = (radial < -0.98 * norms) & (norms < self.negligible)
        gram = gram - radial[:, :, None] * radial[:, None, :]
        lengths = gram.diagonal(dim1=1, dim2=2).clamp(min=0).sqrt()
        # A change too small to matter has no direction.
        least = 0.1 * self.negligible
        self._directed = (lengths > least.maximum(0.2 * norms)) & self.trained[:, None]
        lengths = lengths.where(self._directed, torch.inf)
        # [groups, n, n]: between the changes, without their parts along the weights.
        self.cosines = gram / lengths[:, :, None] / lengths[:, None, :]
        measured = (norms > least) & ~self.only_decays & self.trained[:, None]
        self.weight_cosines = (radial / norms).where(measured, torch.nan)

    def copies(self, memory: Memory) -> Tensor:
        """[n]: whose change repeats another's in some layer, unless that is usual in this run."""
        same = (self.cosines > COPY_COSINE).any(dim=0).fill_diagonal_(False)
        share = same.any(dim=1).double().mean().item()
        usual = memory.run["copies"] = 0.7 * memory.run.get("copies", share) + 0.3 * share
        return same.any(dim=1) & (usual < 0.5 and share < 1)

    def idle(self, memory: Memory) -> Tensor:
        """[n]: who has hardly changed the model, and so shows nothing about honest training."""
        lengths = self.norms.norm(dim=0)
        # Of two replies, the short one may be idle or the long one huge. Earlier rounds tell
        # which, and before there are any, so do the weights, which training changes only in part.
        plausible = memory.run.get("length", IDLE * self._weights_length) / IDLE
        lower, upper = lengths.median(), -(-lengths).median()
        idle = lengths < IDLE * (upper if upper < plausible else lower)
        if len(lengths) == 2 and upper < plausible and "length" not in memory.run:
            # One layer that is held still would make the other client's look huge.
            in_part = (self.norms < IDLE * self.norms.flip(1))[self.trained].any(dim=0)
            return in_part if in_part.sum() == 1 else idle
        return idle

    def remember(self, accepted: Tensor, memory: Memory) -> None:
        """Keep the usual length of the accepted changes."""
        if accepted.any():
            memory.run["length"] = float(self.norms.norm(dim=0)[accepted].median())

    def relative_sizes(self, trusted: Tensor) -> list[float]:
        """Each whole change's length, as a multiple of the usual one."""
        norms = self.norms.norm(dim=0)
        return (norms / norms[trusted].median()).nan_to_num(1).tolist()

    def if_comparable(self, values: Tensor) -> Tensor:
        """[n, groups]: values made from `cosines`, with NaN for a change that has no direction."""
        # What holds between two replies says nothing about which of them is odd.
        return values.where(self._directed & (values.shape[1] > 2), torch.nan).T


def _read(changes: Changes, stride: int) -> tuple[Tensor, Tensor, Tensor, float]:
    """The Gram matrix, the parts along the weights, each `stride`-th value, the weights' norm."""
    weights, samples = changes.layout.flatten(changes.layout.global_state).detach(), []

    def products(columns: slice, block: Tensor) -> Tensor:
        samples.append(block[:, -columns.start % stride :: stride].clone())
        with on_one_core(block):
            return torch.cat([inner_products(block, block), (block @ weights[columns])[:, None]], 1)

    total, length = changes.total(products), float(weights.norm())
    radial = (total[:, -1] / length).nan_to_num(0, 0, 0)
    return total[:, :-1], radial, torch.cat(samples, dim=1).float().cpu(), length
