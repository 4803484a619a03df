"""The base class of plugins: validated options and declared needs."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from torch import Tensor

from fedsafe_hooks.changes import Changes
from fedsafe_hooks.errors import ConfigError, unknown_name


def _as_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("put it in quotes")
    return str(value)


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int) else value or []


Text = Annotated[str, BeforeValidator(_as_text)]
"""An option that holds a name, which a file may spell as a number."""
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]
"""An option that holds names: a list, one name, or "a,b"."""


class Options(BaseModel):
    """Typed, frozen settings. Every problem is reported at once, in one `ConfigError`."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        protected_namespaces=(),
    )

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                option = ".".join(map(str, problem["loc"]))
                message = problem["msg"].removeprefix("Value error, ")
                if problem["type"] == "extra_forbidden":
                    problems.append(unknown_name("option", option, type(self).model_fields))
                elif problem["type"] == "missing":
                    problems.append(f"The option {option!r} is required.")
                elif option:
                    problems.append(f"{option} = {reprlib.repr(problem['input'])}: {message}.")
                else:
                    problems.append(message)
            raise ConfigError(" ".join(problems)) from None


@dataclass(frozen=True)
class Needs:
    """What a plugin can't work without. The guard checks it against the toolkit at set-up."""

    clients: int = 1
    """How many clients a round must sample. With fewer usable replies, the hooks aren't called."""
    fewest: int | None = None
    """The hooks can make do with this many, if enough were sampled and the rest dropped out."""
    evidence: tuple[str, ...] = ()
    """Names of the evidence that at least one client must send."""
    exchange: bool = False
    """It calls `round.ask_clients`."""
    server_model: bool = False
    """It borrows `round.server.model`."""
    server_data: bool = False
    """It reads `round.server.data`."""
    equal_counts: bool = False
    """The mean must ignore example counts, and weigh by trust alone."""
    limit: bool = False
    """No reply may move the model much more than a typical one. The guard sees to that."""
    decides_skip: bool = False
    """It says itself when weights are too low, so a round goes on even if everybody is flagged."""
    gram: bool = False
    """It reads `changes.gram`. Only a hint: screening then computes it in the same pass."""
    per_coordinate: Callable[[Tensor], Tensor] | None = None
    """What it hands to `changes.per_coordinate`. Only a hint: screening may run it in the same
    pass, so it must be pure, and not raise on a block of few rows or with NaN in it."""
    first_pass: Callable[[Changes], object] | None = None
    """What it hands to `changes.once`. Only a hint: if it sets `changes.norms`, screening needs
    no pass of its own. It may meet NaN, and runs again if screening drops somebody."""


class Plugin(Options):
    """A defense or an observer: its fields are its options, its `@hookimpl` methods its hooks."""

    @property
    def needs(self) -> Needs:
        """Override this to ask for more than one client's update."""
        return Needs()
