"""Signals for any model: the size and direction of each layer's change."""

import torch
from torch import Tensor

from fedsafe_hooks import Changes, Memory
from fedsafe_plugins.defenses.fedrace.hardened.survey import STATISTICS, Survey
from fedsafe_plugins.defenses.fedrace.hardened.suspicion import Signal

SAME = 0.999
# A layer's change below this share of a usual client's whole change can do no harm.
NEGLIGIBLE = 0.05


class LayerSignals:
    """Tensors here are [groups, n, ...]."""

    def __init__(self, changes: Changes, survey: Survey) -> None:
        self._changes = changes
        self._names, self._sketches = survey.names, survey.sketches
        # The spread of a cosine between random directions, which is wide in a small layer.
        self._chance = survey.sizes.rsqrt()
        gram, radial = survey.gram, survey.radial
        self._norms = gram.diagonal(dim1=1, dim2=2).sqrt()
        self._negligible = NEGLIGIBLE * self._norms.norm(dim=0).median()
        # Weight decay moves every client along the weights, which says nothing about its data.
        self._only_decays = (radial < -0.98 * self._norms) & (self._norms < self._negligible)
        gram = gram - radial[:, :, None] * radial[:, None, :]
        lengths = gram.diagonal(dim1=1, dim2=2).clamp(min=0).sqrt()
        # A change too small to matter has no direction: NaN.
        least = 0.1 * self._negligible
        # Running statistics are no gradient steps: clients with like data agree on them exactly.
        self._trained = trained = torch.tensor([name != STATISTICS for name in self._names])[
            :, None
        ]
        self._directed = (lengths > least.maximum(0.2 * self._norms)) & trained
        lengths = lengths.where(self._directed, torch.inf)
        self._cosines = gram / lengths[:, :, None] / lengths[:, None, :]
        self._growth = (radial / self._norms).where(
            (self._norms > least) & ~self._only_decays & trained, torch.nan
        )

    def copies(self, memory: Memory) -> Tensor:
        """[n]: whose change repeats another's in some layer, unless that is usual in this run."""
        same = (self._cosines > SAME).any(dim=0).fill_diagonal_(False)
        share = same.any(dim=1).double().mean().item()
        usual = memory.run["copies"] = 0.7 * memory.run.get("copies", share) + 0.3 * share
        return same.any(dim=1) & (usual < 0.5 and share < 1)

    def signals(self, trusted: Tensor, memory: Memory) -> list[Signal]:
        """Size, opposition, growth, likeness and turnabout."""
        return [
            self._size(trusted),
            self._opposition(trusted),
            Signal(
                -self._growth.T,
                least_spread=(3 * self._chance).clamp(min=0.012),
                relative_spread=0.25,
                describe=lambda i, g: f"shrinks the weights of {self._names[g]} unlike the others",
            ),
            self._likeness(),
            self._turnabout(memory),
        ]

    def sizes(self, trusted: Tensor) -> list[float]:
        """Each change's length, as a multiple of the usual one."""
        norms = self._norms.norm(dim=0)
        return (norms / norms[trusted].median()).nan_to_num(1).tolist()

    def remember(self, passed: Tensor, memory: Memory) -> None:
        """Keep a few values of each accepted change, to compare its client's next one with."""
        for i in passed.nonzero().flatten().tolist():
            memory.clients[self._changes.ids[i]]["sketch"] = self._sketches[i].clone()

    def _size(self, trusted: Tensor) -> Signal:
        # More examples mean more steps, but a count is a claim: it excuses a factor of 3 at most.
        counts = torch.tensor([update.num_examples for update in self._changes.updates]).double()
        excused = (counts / counts.median()).sqrt().clamp(1, 3)
        norms = self._norms + self._negligible
        times = norms / norms[:, trusted].median(dim=1, keepdim=True).values
        return Signal(
            (norms / excused).log().where((norms > 0) & ~self._only_decays, torch.nan).T,
            # Running statistics follow a client's data, and differ as much as that does.
            least_spread=torch.where(self._trained.flatten(), 0.1, 0.35),
            most_spread=0.5,
            describe=lambda i, g: (
                f"changes {self._names[g]} {times[g, i]:.1f} times as much as most"
            ),
        )

    def _opposition(self, trusted: Tensor) -> Signal:
        """The cosine with the sum of the other trusted clients' directions."""
        peers = (trusted & ~torch.eye(len(trusted), dtype=torch.bool)).double()
        cosine = (self._cosines * peers).sum(dim=2) / ((peers @ self._cosines) * peers).sum(
            dim=2
        ).sqrt()
        return Signal(
            self._among_others(-cosine.where(peers.sum(dim=1) > 1, torch.nan)),
            least_spread=self._chance.clamp(0.02, 0.2),
            relative_spread=0.3,
            describe=lambda i, g: (
                f"moves {self._names[g]} against the others (cosine {cosine[g, i]:.2f})"
            ),
        )

    def _likeness(self) -> Signal:
        ids = self._changes.ids
        cosine, nearest = (self._cosines - 2 * torch.eye(len(ids))).max(dim=2)
        return Signal(
            self._among_others(cosine.clamp(-SAME, 1 - 1e-6).atanh()),
            least_spread=self._chance.clamp(min=0.015),
            relative_spread=0.2,
            describe=lambda i, g: (
                f"changes {self._names[g]} like client {ids[int(nearest[g, i])]!r} "
                f"(cosine {cosine[g, i]:.2f})"
            ),
        )

    def _turnabout(self, memory: Memory) -> Signal:
        unseen = torch.full_like(self._sketches[0], torch.nan)
        last = [memory.clients[id_].get("sketch", unseen) for id_ in self._changes.ids]
        before = torch.stack(
            [sketch if sketch.shape == unseen.shape else unseen for sketch in last]
        )
        cosine = (
            (self._sketches * before).sum(dim=1) / self._sketches.norm(dim=1) / before.norm(dim=1)
        )
        return Signal(
            -cosine[:, None],
            least_spread=0.15,
            harmless=0,
            describe=lambda i, _: f"turns against its own last update (cosine {cosine[i]:.2f})",
        )

    def _among_others(self, values: Tensor) -> Tensor:
        # What holds between two replies says nothing about which of them is odd.
        return values.where(self._directed & (len(self._changes) > 2), torch.nan).T
