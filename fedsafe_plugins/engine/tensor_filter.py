"""Which entries of the global state are judged."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from fedsafe_hooks import ConfigError, Layout, State
from fedsafe_hooks.errors import unknown_name
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.engine.well_formed import is_dense


def layout_of(global_state: State, config: Config) -> Layout:
    """Lay out the global state, refusing one that the guard can't judge.

    Entries that are no dense tensors must be excluded. Plugins never see them.
    """
    if not isinstance(global_state, Mapping):
        raise ConfigError("The global state must map names to tensors, as state_dict() does.")
    odd = {key for key, x in global_state.items() if not is_dense(x) or x.is_complex()}
    keys = None
    if config.include or config.exclude or odd:
        keys = [
            key
            for key in global_state
            if _matches(key, config.include or ["*"]) and not _matches(key, config.exclude)
        ]
        if config.enforcing and (key := next((key for key in keys if key in odd), None)):
            raise ConfigError(
                f"{key!r} in the global state is not a dense real torch tensor. Raw bytes, trees "
                "and complex numbers can't be judged: convert it, or list it under `exclude`."
            )
        keys = [key for key in keys if key not in odd]
    judged = global_state.values() if keys is None else map(global_state.__getitem__, keys)
    if not any(tensor.is_floating_point() and tensor.numel() for tensor in judged):
        within = " that `include` and `exclude` leave" if config.include or config.exclude else ""
        raise ConfigError(
            f"The global state has no floating-point values{within}, so nothing to defend."
        )
    return Layout(tensors_in(global_state) if odd else global_state, keys)


def tensors_in(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """A state without the entries that are no dense tensors."""
    return OrderedDict((key, x) for key, x in state.items() if is_dense(x))


def with_other_entries(state: State, original: Mapping[str, Any]) -> State:
    """Undo `tensors_in`. Those entries stay as the server has them: no client's is ever taken."""
    if all(key in state or is_dense(x) for key, x in original.items()):
        return state
    others = {key: x for key, x in original.items() if key in state or not is_dense(x)}
    return OrderedDict({**others, **state})


def check_patterns(global_state: State, layout: Layout, config: Config) -> None:
    """Refuse a pattern that matches nothing, and say what goes unjudged."""
    keys = list(global_state)
    for pattern in (*config.include, *config.exclude):
        if not any(_matches(key, [pattern]) for key in keys):
            raise ConfigError(unknown_name("tensor", pattern, keys[:4] + keys[4:][-8:]))
    if unjudged := [*layout.excluded, *(key for key in keys if key not in layout.global_state)]:
        logger.info("fedsafe: %d entries are not judged, such as %r", len(unjudged), unjudged[0])


def _matches(key: str, patterns: Sequence[str]) -> bool:
    """A pattern is a shell-style one for the whole key, or for a module that holds it."""
    return any(fnmatchcase(key, each) or fnmatchcase(key, f"{each}.*") for each in patterns)
