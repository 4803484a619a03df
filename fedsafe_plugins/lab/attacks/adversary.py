"""What an attack knows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fedsafe_hooks import ConfigError, Layout, State
from fedsafe_plugins.lab.tasks import Examples, Task
from fedsafe_plugins.models.state import running_statistics


@dataclass(frozen=True)
class Trial:
    """What the guard would do with some changes."""

    flagged: int
    """How many of the attackers it would flag."""
    step: Tensor
    """How the global model would change."""


class Adversary:
    """The attackers' view of one round. A change is one vector, laid out by `layout`.

    A drill has only the attributes, `change_to` and `last_step`. The rest needs simulated clients.
    """

    def __init__(
        self,
        round: int,
        global_state: State,
        previous_state: State | None,
        per_round: int,
        memory: dict[str, Any],
        generator: torch.Generator,
    ) -> None:
        self.round = round
        # BatchNorm's statistics are sent as trained: a negative variance would give attackers away.
        statistics = running_statistics(global_state)
        self.layout = Layout(global_state, [key for key in global_state if key not in statistics])
        self.per_round = per_round
        self.memory = memory
        """The attack's own, for the whole run. It holds tensors and JSON values."""
        self.generator = generator
        self._previous_state = previous_state

    def change_to(self, state: State) -> Tensor:
        """`state` minus the global state."""
        return self.layout.flatten(state) - self._start

    @cached_property
    def last_step(self) -> Tensor:
        """How the last round changed the global model. It is 0 in round 1."""
        return -self.change_to(self._previous_state or self.layout.global_state)

    @property
    def task(self) -> Task:
        """The task's examples, as public data. The test examples are only for `goal`."""
        _no_clients()

    @cached_property
    def examples(self) -> Examples:
        """The clean data of all of the adversary's clients."""
        _no_clients()

    @cached_property
    def honest_changes(self) -> Tensor:
        """[attackers, values]: what this round's attackers would send if they behaved."""
        _no_clients()

    def model(self) -> nn.Module:
        """A new copy of the global model."""
        _no_clients()

    def accuracy(self, change: Tensor, examples: Examples) -> float:
        """The share of `examples` that the global model plus `change` gets right."""
        _no_clients()

    def try_out(self, changes: Tensor) -> Trial:
        """Show changes, beside the honest replies, to a copy of the guard. Only from `craft`."""
        _no_clients()

    @cached_property
    def _start(self) -> Tensor:
        return self.layout.flatten(self.layout.global_state)


def _no_clients() -> NoReturn:
    raise ConfigError(
        "A drill changes updates on the server, and this attack needs the clients' data. "
        "Run it in `fedsafe bench`."
    )
