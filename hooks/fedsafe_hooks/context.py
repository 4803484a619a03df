"""What hooks are told about their surroundings."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fedsafe_hooks.layout import Layout
from fedsafe_hooks.replies import Evidence, State, Values

AskClients = Callable[[Mapping[str, Values]], Mapping[str, Evidence]]
"""Sends a question to each client id, and returns the answers that came back."""


@dataclass(frozen=True)
class Host:
    """What the toolkit around the guard does and offers. Adapters fill it in."""

    name: str = "Guard.run_round"
    own_rule: bool = False
    """It aggregates single replies itself: flagged ones are left out, and no rule is listed."""
    carries_evidence: bool = True
    ask_clients: AskClients | None = None
    clients_per_round: int | None = None
    """The most replies that a round can have, where that is known."""
    model: torch.nn.Module | None = None
    """A model already loaded on the server. Whoever borrows it leaves it as it was."""
    prompt_template: str | None = None
    """A language model's training text, with `{instruction}` and `{response}` in it."""
    commits: bool = False
    """It calls `Guard.commit` after its own server step. Otherwise `Outcome.state` is saved."""
    deployed: bool = False
    """Its clients may be real, so that a drill is refused."""


@dataclass(frozen=True, eq=False)
class Round:
    """The round as one plugin sees it. Numbers start at 1."""

    number: int
    layout: Layout = field(repr=False)
    """Which tensors of the global state are judged."""
    seed: int
    """Derived from the config's seed, the round and the plugin's name."""
    ask_clients: AskClients = field(repr=False)
    """A second exchange, answered by `answer_server`. Declare it in `Needs.exchange`."""
    output_dir: Path | None = None

    @property
    def global_state(self) -> State:
        """The state that was broadcast."""
        return self.layout.global_state

    @cached_property
    def generator(self) -> torch.Generator:
        """The randomness to use, so that runs repeat and the toolkit's own is left alone."""
        return torch.Generator().manual_seed(self.seed)


@dataclass
class Memory:
    """What a plugin keeps between rounds: tensors and JSON values. The guard saves it."""

    run: dict[str, Any] = field(default_factory=dict)
    clients: defaultdict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))


@dataclass(frozen=True)
class Training:
    """A client's local training, as far as its toolkit shows it."""

    model: torch.nn.Module
    """Holds the state that the server sent."""
    batches: Iterable[Any] | None = None
    optimizer: torch.optim.Optimizer | None = None
    trainer: Any = None
    """A `transformers.Trainer`, where one does the training."""
