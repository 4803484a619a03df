"""Hostile replies and interrupts, for the tests of the promises."""

import math
import sys
from contextlib import contextmanager
from dataclasses import replace

import torch

VALUES = (math.nan, math.inf, -math.inf, 3e38, 1e12, -1e12, 300, -1, 0, 1e-40)
COUNTS = (0, -1, math.nan, 1e-9, 1, 540, 1e18, 10**400, "60", None)
FACTORS = (0, 1e-20, 1e-3, -1, 4, 30, -900, 1e6, 1e30)


def spoiled(tensor, draw):
    value = draw.choice(VALUES) if tensor.is_floating_point() else draw.choice((-1, 0, 2**62))
    one_value = tensor.clone()
    one_value.view(-1)[draw.randrange(tensor.numel())] = value
    forms = (tensor[None], tensor.bool(), tensor.double(), tensor.to_sparse(), None)
    return draw.choice([one_value, torch.full_like(tensor, value), draw.choice(forms)])


def scaled(state, reply, factor):
    floats = {key: x for key, x in state.items() if x.is_floating_point() and "var" not in key}
    changed = {key: old + factor * (reply.state[key] - old) for key, old in floats.items()}
    return replace(reply, state={**reply.state, **changed})


def hostile_reply(state, reply, others, draw):
    kind = draw.choice(["tensor", "tensor", "count", "scale", "scale", "copy", "zero", "evidence"])
    if kind == "evidence":
        evidence = {key: spoiled(x, draw) for key, x in reply.evidence.items()}
        return replace(reply, evidence=evidence or {"unasked": torch.ones(3)})
    if kind == "tensor":
        key = draw.choice(list(state))
        return replace(reply, state={**reply.state, key: spoiled(reply.state[key], draw)})
    if kind == "copy":
        return replace(reply, state=draw.choice(others).state)
    if kind == "zero":
        return replace(reply, state={key: torch.zeros_like(x) for key, x in state.items()})
    if kind == "count":
        return replace(reply, num_examples=draw.choice(COUNTS))
    return replace(scaled(state, reply, draw.choice(FACTORS)), num_examples=draw.choice((60, 540)))


class Interrupt(KeyboardInterrupt):
    pass


@contextmanager
def interrupted_at(last):
    """Raise on reaching that line of the product's code. Yields the lines that have run."""
    lines = []

    def trace(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("fedsafe_"):
            return None
        if event == "line":
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(lines) == last:
                raise Interrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    except Interrupt:
        pass
    finally:
        sys.settrace(earlier)
        torch.set_grad_enabled(True)
