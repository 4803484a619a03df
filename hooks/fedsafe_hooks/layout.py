"""How a state's floating-point tensors line up as one vector."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import accumulate
from operator import attrgetter

import torch
from torch import Tensor

from fedsafe_hooks.replies import State

_CPU_SLICE = 1 << 17
# Kernel launches cost more than cache misses on an accelerator.
_DEVICE_SLICE = 1 << 25


class Layout:
    """The columns of a round: the global state's floating-point tensors, end to end.

    Integer and boolean buffers have no columns, nor has a tensor that the config excludes.
    Vectors are float32, or float64 if the model is.
    """

    def __init__(self, global_state: State, keys: Iterable[str] | None = None) -> None:
        self.global_state = global_state
        self._names = None if keys is None else dict.fromkeys(keys)
        names = global_state if self._names is None else self._names
        self.keys = [key for key in names if global_state[key].is_floating_point()]
        tensors = [global_state[key] for key in self.keys]
        self.device = tensors[0].device
        wide = any(tensor.dtype == torch.float64 for tensor in tensors)
        self.dtype = torch.float64 if wide else torch.float32
        self.sizes = [tensor.numel() for tensor in tensors]
        self.size = sum(self.sizes)
        self.columns = {
            key: slice(end - size, end)
            for key, size, end in zip(self.keys, self.sizes, accumulate(self.sizes), strict=True)
        }

    @property
    def excluded(self) -> list[str]:
        """The keys that this layout was told to leave out."""
        return [] if self._names is None else [k for k in self.global_state if k not in self._names]

    def tensors(self, state: State) -> list[Tensor]:
        """The judged tensors of `state`, on the model's device."""
        tensors = list(map(state.__getitem__, self.keys))
        if self.device.type == "cpu" and all(map(attrgetter("is_cpu"), tensors)):
            return tensors
        return [tensor.to(self.device) for tensor in tensors]

    def pieces(self, state: State) -> list[Tensor]:
        """The judged tensors of `state`, each flat; views where the memory allows."""
        return [tensor.detach().ravel() for tensor in self.tensors(state)]

    def flatten(self, state: State) -> Tensor:
        """Copy `state`, or anything shaped like it, into one vector."""
        return torch.cat(self.pieces(state), out=self.empty(self.size))

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """View a vector as tensors by name."""
        return {
            key: part.view(self.global_state[key].shape)
            for key, part in zip(self.keys, vector.split(self.sizes), strict=True)
        }

    def apply(self, change: Tensor, buffers: State) -> dict[str, Tensor]:
        """Build the state `global + change`, taking tensors that have no columns from `buffers`."""
        parts = self.unflatten(change)
        state = OrderedDict()
        with torch.no_grad():
            for key, old in self.global_state.items():
                if key in parts:
                    state[key] = _add(parts[key], old)
                else:
                    state[key] = buffers[key].to(old.device, old.dtype, copy=True)
        return state

    def empty(self, *shape: int) -> Tensor:
        """Allocate working memory."""
        return torch.empty(shape, dtype=self.dtype, device=self.device)


def _add(change: Tensor, old: Tensor) -> Tensor:
    if change.dtype is old.dtype and change.device == old.device:
        return change + old
    step = _CPU_SLICE if old.is_cpu else _DEVICE_SLICE
    if old.numel() <= step:
        return (change.to(old.device) + old).to(old.dtype)
    # In slices, or a large 16-bit tensor would be held twice more in 32 bits.
    new = old.new_empty(old.shape)
    for out, *parts in zip(*(x.ravel().split(step) for x in (new, change, old)), strict=True):
        out.copy_(_add(*parts))
    return new
