"""Screening: dropping what can't be aggregated, at the cost of its sender alone."""

import math
import reprlib
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeGuard

import torch
from torch import Tensor

from fedsafe_hooks import (
    MAX_EVIDENCE_BYTES,
    Changes,
    ClientUpdate,
    ConfigError,
    Evidence,
    Layout,
    Needs,
    NoUpdate,
    State,
)
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.engine.averaging import WeightedChanges

MAX_EVIDENCE_ENTRIES = 64
MAX_EXAMPLES = 2**63
# The square of this, and so every distance and inner product, still fits in float32.
MAX_NORM = 1e18

_INTEGERS = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_KINDS = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), "float"),
    **{getattr(torch, name): "integer" for name in _INTEGERS if hasattr(torch, name)},
    torch.bool: "boolean",
}
_short = reprlib.Repr()
_short.maxstring = 120
_short.maxlist = 3


def screen(
    layout: Layout,
    replies: Sequence[ClientUpdate | NoUpdate],
    config: Config,
    needs: Sequence[Needs],
    check_evidence: Callable[[Evidence], str | None],
    has_applied: bool,
) -> tuple[Changes, list[NoUpdate]]:
    """Split replies into those that can be aggregated, and the rest. `needs` are the defenses'."""
    passed, dropped = screen_form(layout, replies, check_evidence)
    changes = Changes(layout, passed)
    if not passed:
        if not has_applied and looks_masked(layout.global_state, replies):
            raise ConfigError(
                "Every reply holds integers in place of the model's floats, as under secure "
                "aggregation, where single updates are hidden. Send plain updates to be judged."
            )
        return changes, dropped
    if not needs and _mean_is_sound(changes, config.max_examples_ratio):
        return changes, dropped
    _share_first_pass(changes, needs)
    changes, unusable = screen_values(changes)
    if unusable and (key := first_non_finite(layout.global_state)) is not None:
        problem = f"{key!r} in the global state holds NaN or infinity"
        # A monitored toolkit may have averaged a NaN in, and must go on as it would have.
        if config.enforcing:
            raise ConfigError(
                f"{problem}. Start from a finite model, and don't share constant masks."
            )
        unusable = [NoUpdate(reply.client_id, "lost", problem) for reply in unusable]
    return changes, dropped + unusable


def _mean_is_sound(changes: Changes, ratio: float | None) -> bool:
    """A bad value also shows in the mean, which is kept: a clean round reads each update once."""
    shares = WeightedChanges(changes, capped_counts(claimed_counts(changes), ratio)).shares
    return bool(changes.weighted_sum(shares).norm() <= MAX_NORM * shares.min() / 2)


def _share_first_pass(changes: Changes, needs: Sequence[Needs]) -> None:
    """Get the norms from a pass over the updates that a defense would make anyway."""
    if any(each.gram for each in needs):
        _ = changes.gram
    elif passes := [each.first_pass for each in needs if each.first_pass]:
        changes.once(passes[0])
    elif len(needs) == 1 and needs[0].per_coordinate:
        changes.precompute(needs[0].per_coordinate)


def screen_form(
    layout: Layout,
    replies: Sequence[ClientUpdate | NoUpdate],
    check_evidence: Callable[[Evidence], str | None],
) -> tuple[list[ClientUpdate], list[NoUpdate]]:
    """Split replies by everything that shows without reading the updates' values.

    Both lists are in order of id, so that nothing later depends on the order of arrival.
    """
    by_id: dict[str, list[ClientUpdate | NoUpdate]] = {}
    for reply in replies:
        by_id.setdefault(str(reply.client_id), []).append(reply)
    expected = {key: (tensor.shape, tensor.dtype) for key, tensor in layout.global_state.items()}
    excluded = {key: layout.global_state[key] for key in layout.excluded}
    passed, dropped = [], []
    for id_, (reply, *repeats) in sorted(by_id.items()):
        state: Any = getattr(reply, "state", None)
        # A client may keep an excluded tensor to itself, which counts as leaving it unchanged.
        if excluded and isinstance(state, Mapping):
            state = {**excluded, **state}
        if repeats:
            dropped.append(NoUpdate(id_, "rejected", f"{len(repeats) + 1} replies carry this id"))
        elif isinstance(reply, NoUpdate):
            dropped.append(NoUpdate(id_, reply.status, reply.reason))
        elif isinstance(reply.num_examples, (int, float, Real)) and reply.num_examples == 0:
            dropped.append(NoUpdate(id_, "idle", "trained on no examples"))
        elif problem := (
            _count_problem(reply.num_examples)
            or _state_problem(state, expected)
            or _size_problem(state, excluded)
            or evidence_problem(reply.evidence)
            or (check_evidence(reply.evidence) if reply.evidence else None)
        ):
            dropped.append(NoUpdate(id_, "rejected", problem))
        else:
            passed.append(ClientUpdate(id_, state, float(reply.num_examples), reply.evidence))
    return passed, dropped


def screen_values(changes: Changes) -> tuple[Changes, list[NoUpdate]]:
    """Drop non-finite and absurdly large changes. Both show in the norms."""
    usable = (changes.norms <= MAX_NORM).tolist()
    dropped = []
    for update, is_usable in zip(changes.updates, usable, strict=True):
        if is_usable:
            continue
        key = first_non_finite(update.state)
        reason = f"{key!r} holds NaN or infinity" if key else f"its change exceeds {MAX_NORM:.0e}"
        dropped.append(NoUpdate(update.client_id, "rejected", reason))
    return changes.select([i for i, is_usable in enumerate(usable) if is_usable]), dropped


def claimed_counts(changes: Changes) -> list[float]:
    """Each client's example count, as it was sent."""
    return [update.num_examples for update in changes.updates]


def capped_counts(counts: Sequence[float], ratio: float | None) -> list[float]:
    """Example counts, none above `ratio` times their lower median."""
    if ratio is None or not counts:
        return list(counts)
    cap = ratio * statistics.median_low(counts)
    return [min(count, cap) for count in counts]


def looks_masked(global_state: State, replies: Sequence[ClientUpdate | NoUpdate]) -> bool:
    """Whether every client sent integers for the model's floats, as under secure aggregation."""
    states = [reply.state for reply in replies if isinstance(reply, ClientUpdate)]
    return len(states) > 1 and all(
        isinstance(state, Mapping)
        and state.keys() == global_state.keys()
        and all(is_dense(tensor) and not tensor.is_floating_point() for tensor in state.values())
        for state in states
    )


def evidence_problem(evidence: object) -> str | None:
    """Say why evidence isn't a small set of finite, named tensors."""
    if not isinstance(evidence, Mapping):
        return "its evidence is not a mapping of names to tensors"
    if not evidence:
        return None
    if len(evidence) > MAX_EVIDENCE_ENTRIES:
        return f"its evidence has more than {MAX_EVIDENCE_ENTRIES} entries"
    for name, value in evidence.items():
        if not (isinstance(name, str) and is_dense(value)):
            return f"its evidence {_short.repr(name)} is not a named, dense tensor"
    size = sum(value.numel() * value.element_size() for value in evidence.values())
    if size > MAX_EVIDENCE_BYTES:
        return f"its evidence takes {size:,} bytes, over the limit of {MAX_EVIDENCE_BYTES:,}"
    if (name := first_non_finite(evidence)) is not None:
        return f"its evidence {_short.repr(name)} holds NaN or infinity"
    return None


def _count_problem(count: float) -> str | None:
    if isinstance(count, bool) or not isinstance(count, (int, float, Real)):
        return f"its example count is a {type(count).__name__}, not a number"
    # A weight so small that it rounds to nothing would hide the update from screening.
    if not 1 / MAX_EXAMPLES <= count <= MAX_EXAMPLES:
        return "its example count is not a positive number below 2**63"
    return None


def _size_problem(state: State, keys: Iterable[str]) -> str | None:
    """For tensors without columns, whose values no norm shows."""
    odd = (key for key in keys if not state[key].double().norm() <= MAX_NORM)
    return next((f"{key!r} holds NaN, infinity or an absurd value" for key in odd), None)


def _state_problem(
    state: object, expected: Mapping[str, tuple[torch.Size, torch.dtype]]
) -> str | None:
    if not isinstance(state, Mapping):
        return "its state is not a mapping of names to tensors"
    if state.keys() != expected.keys():
        missing = [key for key in expected if key not in state]
        extra = [key for key in state if key not in expected]
        problem = f"its keys differ: missing {_short.repr(missing)}"
        if extra:
            return f"{problem}, unexpected {_short.repr(extra)}"
        return f"{problem} (if clients keep these to themselves, list them under `exclude`)"
    for key, (shape, dtype) in expected.items():
        tensor = state[key]
        if not is_dense(tensor):
            return f"{key!r} is not a readable numeric array, dense and real"
        if tensor.shape != shape:
            return f"{key!r} has shape {_short.repr(tuple(tensor.shape))}, not {tuple(shape)}"
        if tensor.dtype != dtype:
            if _KINDS[tensor.dtype] != _KINDS[dtype]:
                return f"{key!r} is {tensor.dtype}, not a {_KINDS[dtype]} type like {dtype}"
            if not tensor.to(dtype).isfinite().all():
                return f"{key!r} holds values that are not finite as {dtype}"
    return None


def is_dense(tensor: object) -> TypeGuard[Tensor]:
    """Whether something is a tensor that can be read and summed."""
    return (
        isinstance(tensor, Tensor)
        and tensor.dtype in _KINDS
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested)
    )


def first_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    """The name of the first tensor that holds NaN or infinity."""
    # A finite sum is the quicker proof.
    odd = (
        key
        for key, x in tensors.items()
        if not (math.isfinite(x.sum().item()) or x.isfinite().all())
    )
    return next(odd, None)
