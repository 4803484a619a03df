"""The clients that are left in a round, and the state that they give."""

from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fedsafe_hooks import Changes, ClientUpdate
from fedsafe_plugins.models.state import likely_variances, never_negative, wide_dtype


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
        # A rule may add noise or go beyond the replies, and even a mean of changes is rounded.
        return self.with_valid_variances(layout.apply(change, unjudged))

    def with_valid_variances(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """`state`, with the replies' own value wherever a step has made a variance negative."""
        old = self.changes.layout.global_state
        known = dict.fromkeys(never_negative(old))
        for key in known | dict.fromkeys(likely_variances(old)):
            if key in state and state[key].is_floating_point() and state[key].min() < 0:
                sent = self._stack(key)
                # Screening hasn't checked a likely one, and the guess itself may be wrong.
                own = (
                    self._mean(sent).clamp(min=0)
                    if key in known
                    else sent.sort(dim=0).values[len(sent) // 2]
                ).to(state[key])
                repaired = state[key].where((state[key] >= 0) | (own < 0), own)
                state = OrderedDict({**state, key: repaired})
        return state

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
        """An integer buffer or an excluded tensor. By value, since it may start infinite."""
        sent, integer = self._stack(key), not (old.is_floating_point() or old.is_complex())
        if not (integer or self.defended):
            result = self._mean(sent)
        else:
            if len(sent) == 2 and old.isfinite().all():
                # Either of two may be the false one, so the old value gets a vote.
                sent = torch.cat([sent, _real(old.detach())[None].to(sent)])
            ordered = sent.sort(dim=0).values
            lower, upper = ordered[(len(sent) - 1) // 2], ordered[len(sent) // 2]
            result = lower if integer or len(sent) % 2 else lower / 2 + upper / 2
        return torch.view_as_complex(result.contiguous()) if old.is_complex() else result

    def _stack(self, key: str) -> Tensor:
        old = self.changes.layout.global_state[key]
        dtype = wide_dtype(old)
        sent = [update.state[key].to(old.device, dtype) for update in self.changes.updates]
        return _real(torch.stack(sent).detach())

    def _mean(self, sent: Tensor) -> Tensor:
        return torch.tensordot(self.shares.to(sent.dtype).to(sent.device), sent, dims=1)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
