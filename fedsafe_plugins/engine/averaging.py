"""The clients that are left in a round, and the state that they give."""

from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fedsafe_hooks import Changes, ClientUpdate
from fedsafe_plugins.models.state import never_negative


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
        state = layout.apply(change, unjudged)
        # A mean of variances is one too, but a rule may add noise or go beyond the replies.
        return state if self.change is None else self.with_valid_variances(state)

    def with_valid_variances(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """`state`, with the replies' mean wherever a step has made a variance negative."""
        for key in never_negative(self.changes.layout.global_state):
            if key in state and state[key].is_floating_point() and state[key].min() < 0:
                mean = self._mean(self._stack(key)).to(state[key])
                state = OrderedDict({**state, key: state[key].where(state[key] >= 0, mean)})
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
        # 16-bit floats are summed in 32, and every kind of integer can be sorted as int64.
        floating = old.is_floating_point() or old.is_complex()
        dtype = torch.promote_types(old.dtype, torch.float32) if floating else torch.int64
        sent = [update.state[key].detach().to(old.device, dtype) for update in self.changes.updates]
        return _real(torch.stack(sent))

    def _mean(self, sent: Tensor) -> Tensor:
        return torch.tensordot(self.shares.to(sent.dtype).to(sent.device), sent, dims=1)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
