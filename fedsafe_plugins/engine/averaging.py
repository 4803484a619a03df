"""The clients that are left in a round, and the state that they give."""

from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fedsafe_hooks import Changes, ClientUpdate, Layout
from fedsafe_plugins.kernels import median


@dataclass(frozen=True, eq=False)
class WeightedChanges:
    """The clients that shape the new state, each weighing `counts[i]`."""

    changes: Changes
    counts: list[float]
    defended: bool = False
    """A defense has judged them, so what it couldn't see must not be averaged."""
    transformed: bool = False
    change: Tensor | None = None
    """A rule's result, in place of the mean."""

    def select(self, indices: list[int]) -> "WeightedChanges":
        """Some of the clients."""
        counts = [self.counts[i] for i in indices]
        return replace(self, changes=self.changes.select(indices), counts=counts)

    @cached_property
    def shares(self) -> Tensor:
        """[n]: each one's part of the mean."""
        counts = torch.tensor(self.counts, dtype=torch.float64)
        return counts / counts.sum()

    @cached_property
    def state(self) -> dict[str, Tensor]:
        """The new global state."""
        layout = self.changes.layout
        if not self.changes:
            return OrderedDict(
                (key, old.detach().clone()) for key, old in layout.global_state.items()
            )
        unjudged = {
            key: self._combine(key, old)
            for key, old in layout.global_state.items()
            if key not in layout.columns
        }
        change = self.changes.weighted_sum(self.shares) if self.change is None else self.change
        return layout.apply(change, unjudged)

    def updates(self) -> list[ClientUpdate]:
        """Each one's update, after any `pre_aggregate`."""
        updates = []
        for i, update in enumerate(self.changes.updates):
            state = update.state
            if self.transformed:
                state = self.changes.layout.apply(self.changes.row(i), state)
            updates.append(replace(update, state=state, num_examples=self.counts[i]))
        return updates

    def _combine(self, key: str, old: Tensor) -> Tensor:
        """An integer buffer or an excluded tensor."""
        if not old.is_floating_point():
            sent = [u.state[key].to(old.device, torch.int64) for u in self.changes.updates]
            return torch.stack(sent).median(dim=0).values
        part = Changes(Layout(self.changes.layout.global_state, [key]), self.changes.updates)
        if not part.layout.size:
            return old
        change = part.per_coordinate(median) if self.defended else part.weighted_sum(self.shares)
        return old + change.view(old.shape)
