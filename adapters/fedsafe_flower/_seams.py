"""Ways into Flower where it has no hook. Native support would need none of them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any


def is_a(thing: object, *patterns: str) -> bool:
    """Whether it is of a Flower class with such a name, in whichever API and release."""
    return any(
        fnmatchcase(kind.__name__, pattern)
        for kind in type(thing).__mro__
        if kind.__module__.startswith("flwr.")
        for pattern in patterns
    )


def callers() -> Iterator[dict[str, Any]]:
    """The variables of each method that the present call runs inside, innermost first.

    A strategy has no other way to see a wrapper around it, nor a client function its mods.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and "self" in frame.f_locals:
            yield frame.f_locals


def called_by(*patterns: str) -> bool:
    """Whether the present call runs inside a method of such a Flower class."""
    return any(is_a(variables["self"], *patterns) for variables in callers())


def has_mod(name: str) -> bool:
    """Whether the present call is under such a mod, or in a ClientApp that uses one anywhere."""
    for variables in callers():
        if is_a(caller := variables["self"], name):
            return True
        for function in caller._registered_funcs.values() if is_a(caller, "ClientApp") else ():
            # Flower chains mods through closures.
            while inspect.isfunction(function):
                chain = inspect.getclosurevars(function).nonlocals
                if is_a(chain.get("_mod"), name):
                    return True
                function = chain.get("_ffn")
    return False


def is_simulation(link: object) -> bool:
    """Whether a grid, or the oldest simulator's client proxy, leads to simulated clients."""
    return is_a(link, "InMemoryGrid", "Ray*ClientProxy")


def simulated_nodes(link: Any) -> list[str]:
    """A simulation's node ids by partition, which is the order in which they were registered."""
    if not is_a(link, "InMemoryGrid"):
        return []
    nodes = link.state.nodes if hasattr(link.state, "nodes") else link.state.node_ids
    return list(map(str, list(nodes)))


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the length of a block."""
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)
