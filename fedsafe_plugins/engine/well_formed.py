"""Whether a reply has the model's form, which shows without reading its update's values."""

import cmath
import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeGuard

import torch
from torch import Tensor

from fedsafe_hooks import (
    MAX_EVIDENCE_BYTES,
    ClientUpdate,
    Evidence,
    Layout,
    NoUpdate,
    State,
)

MAX_EVIDENCE_ENTRIES = 64
MAX_EXAMPLES = 2**63

_INTEGERS = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_KINDS = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), "float"),
    **{getattr(torch, name): "integer" for name in _INTEGERS if hasattr(torch, name)},
    torch.bool: "boolean",
    **dict.fromkeys((torch.complex64, torch.complex128), "complex"),
}
_short = reprlib.Repr()
_short.maxstring = 120
_short.maxlist = 3


def screen_form(
    layout: Layout,
    replies: Sequence[ClientUpdate | NoUpdate],
    check_evidence: Callable[[Evidence], str | None],
) -> tuple[list[ClientUpdate], list[NoUpdate]]:
    """Split replies into those of the right form, and the rest.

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
            or _excluded_problem(state, excluded)
            or evidence_problem(reply.evidence)
            or (check_evidence(reply.evidence) if reply.evidence else None)
        ):
            dropped.append(NoUpdate(id_, "rejected", problem))
        else:
            passed.append(ClientUpdate(id_, state, float(reply.num_examples), reply.evidence))
    return passed, dropped


def evidence_problem(evidence: object) -> str | None:
    """Say why evidence isn't a small set of finite, named tensors."""
    if not isinstance(evidence, Mapping):
        return "its evidence is not a mapping of names to tensors"
    if not evidence:
        return None
    if len(evidence) > MAX_EVIDENCE_ENTRIES:
        return f"its evidence has more than {MAX_EVIDENCE_ENTRIES} entries"
    for name, value in evidence.items():
        if not (isinstance(name, str) and is_dense(value) and not value.is_complex()):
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


def _excluded_problem(state: State, excluded: State) -> str | None:
    """An infinity may stay where the model has one, as in a mask or a quantiser's start."""
    for key, old in excluded.items():
        new = state[key]
        if first_non_finite({key: new}) and not (new.isfinite() | (new == old.to(new))).all():
            return f"{key!r} holds NaN or infinity"
    return None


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
        if not (cmath.isfinite(x.sum().item()) or x.isfinite().all())
    )
    return next(odd, None)
