"""What the features and the signals may read of a round."""

from functools import cached_property

import torch
from torch import Tensor

from fedsafe_hooks import Changes, Memory
from fedsafe_plugins.defenses.auto.layers import LayerChanges
from fedsafe_plugins.kernels import median
from fedsafe_plugins.models.classifier.head import Head

# Separate runs of training don't come this close, unless they have the same data and order.
COPY_COSINE = 0.999
# A change below this share of the usual length can do no harm, and may be only rounding.
IDLE = 0.05
# Of fewer clients, one alone could decide what is usual.
LEAST_PEERS = 3


class Measurements:
    """One round. Its tensors are shared, so don't change them in place."""

    def __init__(
        self, changes: Changes, layers: LayerChanges, head: Head | None, memory: Memory
    ) -> None:
        self.changes, self.layers, self.memory = changes, layers, memory
        self.head = head
        """The last layer, if the model is a classifier."""
        self.records = [memory.clients[id_] for id_ in changes.ids]
        """What is remembered of each client."""
        self.idle = layers.lengths <= IDLE * layers.lengths.median()
        """[n]: who has hardly changed the model."""
        self.cosines = cosines(layers.grams.sum(dim=0))
        """[n, n]: between the changes."""
        self.same = (self.cosines > COPY_COSINE).fill_diagonal_(True)
        """[n, n]: which changes are copies of each other."""
        distinct = ~self.idle & ~(self.same & ~self.idle).tril(-1).any(dim=1)
        # If nearly all updates are the same, copying is what honest clients do here.
        merges = distinct.sum() >= LEAST_PEERS
        self._selves = self.same if merges else torch.eye(len(changes), dtype=torch.bool)
        self.peers = distinct if merges else ~self.idle
        """[n]: who sets the standard. Accomplices who send one update count once."""
        self.has_majority = bool(self.peers.sum() >= LEAST_PEERS)
        self.features = torch.empty(0)
        """[n, views, features]: see `features.measure_features`. Set before any signal runs."""
        self.classes: dict[str, Tensor] = {}
        """By the name of a row in `features.classes`, [n]: the class that it stands for."""
        self._rows = self.peers.nonzero().flatten()

    @cached_property
    def others(self) -> Tensor:
        """[n, n]: the peers that each client is compared with. None, without a majority."""
        return self.peers & ~self._selves & self.has_majority

    @cached_property
    def global_head(self) -> tuple[Tensor, Tensor]:
        """The global model's last layer: weights [classes, features] and biases [classes]."""
        assert self.head
        weights, biases = self.head.read([self.changes.layout.global_state], self.changes.layout)
        return weights[0], biases[0]

    @cached_property
    def head_changes(self) -> tuple[Tensor, Tensor]:
        """Each client's change to both, scaled so that its rows have a mean square length of 1.

        Softmax ignores what all rows share, so that part is taken out and can hide nothing.
        """
        assert self.head
        sent = self.head.read(
            [update.state for update in self.changes.updates], self.changes.layout
        )
        rows, offsets = (new - old for new, old in zip(sent, self.global_head, strict=True))
        rows, offsets = (
            rows - rows.mean(dim=1, keepdim=True),
            offsets - offsets.mean(dim=1, keepdim=True),
        )
        size = (rows.flatten(1).norm(dim=1) / self.head.classes**0.5).clamp(min=1e-20)
        return rows.div_(size[:, None, None]), offsets / size[:, None]

    def usual(self, values: Tensor) -> Tensor:
        """The peers' median of [n, width] values, or NaN without a majority."""
        if not self.has_majority:
            return torch.full_like(values[0], torch.nan)
        return median(values[self._rows.to(values.device)])


def cosines(gram: Tensor) -> Tensor:
    """[..., n, n] cosines from inner products. They are 0 where a vector is."""
    lengths = gram.diagonal(dim1=-2, dim2=-1).clamp(min=0).sqrt()
    return (gram / lengths[..., None] / lengths[..., None, :]).nan_to_num(0, 0, 0)


def with_others(cosines: Tensor, others: Tensor) -> Tensor:
    """[..., n]: the cosine between each direction and the sum of its `others`' directions."""
    chosen = others.to(cosines.dtype)
    return (cosines * chosen).sum(dim=-1) / ((chosen @ cosines) * chosen).sum(dim=-1).sqrt()
