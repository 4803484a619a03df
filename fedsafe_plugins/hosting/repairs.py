"""Undoing what a toolkit's server step does to tensors that are no trained weights."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import Outcome, State
from fedsafe_plugins.models.state import cast_like
from fedsafe_plugins.storage.codec import map_leaves


class IntegerBuffers:
    """Toolkits average integer buffers into floats, which would fail every reply next round."""

    def __init__(self) -> None:
        self.dtypes: dict[str, torch.dtype] = {}

    def note(self, state: State) -> None:
        """Remember which of a model's tensors are integers."""
        for key, x in state.items() if isinstance(state, Mapping) else ():
            if isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex()):
                self.dtypes[key] = x.dtype

    def restored(self, state: State) -> State:
        """A copy of a mapping, in which the buffers that were once integers are so again."""
        if not isinstance(state, Mapping):
            return state
        rounded = {
            key: new.round().to(dtype)
            for key, dtype in self.dtypes.items()
            if isinstance(new := state.get(key), Tensor) and new.is_floating_point()
        }
        return OrderedDict({**state, **rounded})


def repaired(
    stepped: State,
    sent: State,
    integers: IntegerBuffers,
    excluded: Iterable[str],
    outcome: Outcome | None,
) -> State:
    """A step's result in the dtypes of `sent`, with buffers from `outcome` where it spoiled them.

    If it needs no repair, `stepped` itself is returned.
    """
    state = dict(integers.restored(stepped))
    if outcome:
        medians = {key: outcome.state[key] for key in integers.dtypes if key in state}
        state |= {key: x for key, x in medians.items() if not x.equal(state[key].to(x))}
        # A step from a value that starts infinite, as an excluded one may, gives NaN.
        spoiled = [key for key in excluded if key in state and state[key].isnan().any()]
        state |= {key: outcome.state[key] for key in spoiled}
    state |= cast_like(state, sent)
    return stepped if all(state[key] is stepped[key] for key in state) else OrderedDict(state)


def count_overflows(values: Any) -> int:
    """How many tensors in nested values aren't finite."""
    found: list[bool] = []
    map_leaves(lambda x: found.append(isinstance(x, Tensor) and not x.isfinite().all()), values)
    return sum(found)
