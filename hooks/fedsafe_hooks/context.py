"""What hooks are told about their surroundings."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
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
    """The toolkit's own model. Defenses get it as `round.server.model`, unless one is set."""
    prompt_template: str | None = None
    """A language model's training text, with `{instruction}` and `{response}` in it."""
    commits: bool = False
    """A loop calls `Guard.commit` after its own server step. Otherwise `Outcome.state` is saved."""
    repeatable_step: bool = False
    """The adapter can take its server step back, so a rejected round can be aggregated again."""
    central_dp: bool = False
    """It adds noise that is calibrated to a fixed number of equally weighted clients."""
    deployed: bool = False
    """Its clients may be real, so that a drill is refused."""
    device: torch.device | str | None = None
    """Where the toolkit trains. A lent model that rests on the CPU is moved there while in use."""
    is_main_process: bool = True
    """False in the further processes of one server, which read `output_dir` and write nothing."""
    problems: tuple[str, ...] = ()
    """Why this setup can't be guarded: a sentence each, with the way out."""


@dataclass(frozen=True, eq=False)
class Server:
    """What the operator and the toolkit lend to defenses. Declare its use in `Needs`."""

    model: torch.nn.Module | None = None
    """Use it through `fedsafe_plugins.models.borrowing.holding`, which leaves it as it was."""
    data: Sequence[Any] = ()
    """Clean batches: pairs of inputs and labels, or dicts."""
    device: torch.device | str | None = None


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
    server: Server = field(default_factory=Server, repr=False)
    client_named: Callable[[str], str] = field(default=str, repr=False)
    """The id of the client that the operator means by a name, a connection or a partition."""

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
    clients: MutableMapping[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    """By client id. A client that is new gets an empty dict."""


@dataclass(frozen=True)
class Training:
    """A client's local training, as far as its toolkit shows it."""

    model: torch.nn.Module
    """Holds the state that the server sent."""
    batches: Iterable[Any] | None = None
    optimizer: torch.optim.Optimizer | None = None
    trainer: Any = None
    """A `transformers.Trainer`, where one does the training."""
