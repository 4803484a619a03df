"""Reading a shared state, and matching it with a model's own."""

from collections import OrderedDict
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError, State
from fedsafe_plugins.models.llm.lora import plain_key

_NEVER_NEGATIVE = ("running_var", "moving_variance", "moving_variance:0")


def cast_like(state: State, like: State, copy: bool = False) -> OrderedDict[str, Tensor]:
    """The entries that both have, from `state`, in the order, dtypes and devices of `like`."""
    return OrderedDict(
        (key, _cast(state[key], old, copy)) for key, old in like.items() if key in state
    )


def _cast(new: Any, old: Any, copy: bool) -> Any:
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)):
        return new
    return new.to(old.device, old.dtype, copy=copy)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The type to calculate in: at least 32 bits for floats, and int64 for every integer."""
    floating = tensor.is_floating_point() or tensor.is_complex()
    return torch.promote_types(tensor.dtype, torch.float32) if floating else torch.int64


def model_keys(state: State, own: State) -> dict[str, str]:
    """For each key of a shared state, the key that it has in a model's `state_dict()`.

    Apps share tensors under the model's names, under those of one submodule, under those with
    which PEFT saves an adapter, or all of them by position.
    """
    first = next(iter(state), "")
    by_plain_key = {} if state.keys() <= own.keys() else {plain_key(key): key for key in own}
    prefixes = [key.removesuffix(first) for key in own if key.endswith(f".{first}")]
    for namings in (
        [[by_plain_key.get(plain_key(key), key) for key in state]],
        [[prefix + key for key in state] for prefix in prefixes],
        [list(own)] if first.isdigit() else [],
    ):
        shapes = [tensor.shape for tensor in state.values()]
        fitting = [keys for keys in namings if [k in own and own[k].shape for k in keys] == shapes]
        if len(fitting) == 1 and state:
            return dict(zip(state, fitting[0], strict=True))
    odd = next((k for k, x in state.items() if k not in own or own[k].shape != x.shape), first)
    raise ConfigError(
        f"The shared state can't be matched to the model's state_dict(), for example at {odd!r}."
    )


def running_statistics(state: State) -> list[str]:
    """The keys of each batch norm's running mean and variance.

    Where tensors are only numbered, a batch norm is a run of four vectors that ends in these two.
    """
    found = {key for key in state if key.endswith(("running_mean", "running_var"))}
    for shape, run in groupby(filter(str.isdigit, state), lambda key: state[key].shape):
        if len(keys := list(run)) >= 4 and len(shape) == 1:
            found.update(keys[-2:])
    return [key for key in state if key in found]


def never_negative(state: State) -> list[str]:
    """The keys of batch norms' variances, in torch's, Keras's or Flax's names.

    Where tensors are only numbered, torch's are two equal vectors and then an integer counter.
    """
    found = [key for key in state if key.endswith(_NEVER_NEGATIVE)]
    # A parameter that is merely called `var` may be a log variance.
    found += [key for key in state if key.endswith("var") and "batch_stats" in key]
    numbered = [(key, state[key]) for key in state if key.isdigit()]
    for (_, mean), (key, x), (_, count) in zip(numbered, numbered[1:], numbered[2:], strict=False):
        counted = count.numel() == 1 and not count.is_floating_point()
        found += [key] if counted and mean.shape == x.shape and _may_be_variance(x) else []
    return [key for key in found if state[key].numel() and state[key].is_floating_point()]


def likely_variances(state: State) -> list[str]:
    """Numbered tensors that stand where Keras puts a variance. Nobody is blamed on this guess."""
    keys = [key for key in running_statistics(state) if key.isdigit()]
    return [key for key in keys[1::2] if _may_be_variance(state[key])]


def _may_be_variance(x: Tensor) -> bool:
    # Rounding may have left a constant feature's variance just below 0.
    if x.ndim != 1 or not (x.is_floating_point() and len(x)):
        return False
    lowest = x.min().item()
    return lowest > 0 or x.mean().item() > -1e3 * lowest
