"""Which tensors of the global state are judged."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from fedsafe_hooks import ConfigError, Layout, State
from fedsafe_hooks.errors import unknown_name
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.engine.screening import is_dense


def layout_of(global_state: State, include: Sequence[str], exclude: Sequence[str]) -> Layout:
    """Lay out the global state, refusing one that the guard can't judge."""
    if not isinstance(global_state, Mapping):
        raise ConfigError("The global state must map names to tensors, as state_dict() does.")
    for key, tensor in global_state.items():
        if not is_dense(tensor):
            raise ConfigError(
                f"{key!r} in the global state is not a dense real torch tensor. Raw bytes "
                "and trees can't be judged: convert it, or leave it out of the shared state."
            )
    keys = None
    if include or exclude:
        keys = [
            key
            for key in global_state
            if _matches(key, include or ["*"]) and not _matches(key, exclude)
        ]
    judged = global_state.values() if keys is None else map(global_state.__getitem__, keys)
    if not any(tensor.is_floating_point() and tensor.numel() for tensor in judged):
        within = "" if keys is None else " that `include` and `exclude` leave"
        raise ConfigError(
            f"The global state has no floating-point values{within}, so nothing to defend."
        )
    return Layout(global_state, keys)


def check_patterns(layout: Layout, include: Sequence[str], exclude: Sequence[str]) -> None:
    """Refuse a pattern that matches nothing, and say what goes unjudged."""
    keys = list(layout.global_state)
    for pattern in (*include, *exclude):
        if not any(_matches(key, [pattern]) for key in keys):
            raise ConfigError(unknown_name("tensor", pattern, keys[:4] + keys[4:][-8:]))
    if excluded := layout.excluded:
        logger.info("fedsafe: %d tensors are not judged, such as %r", len(excluded), excluded[0])


def _matches(key: str, patterns: Sequence[str]) -> bool:
    """A pattern is a shell-style one for the whole key, or for a module that holds it."""
    return any(fnmatchcase(key, each) or fnmatchcase(key, f"{each}.*") for each in patterns)
