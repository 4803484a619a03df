"""A few rounds of real training under one defense, recorded so that checks can replay them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedsafe_hooks import ClientUpdate, Evidence, Host, Outcome, Plugin, State, Training, Values
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.config.reading import ConfigSource
from fedsafe_plugins.engine.culprits import Replies
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.hosting.client import answer_question, record_evidence

ROUNDS = 4

Exchange = tuple[State, list[ClientUpdate]]
"""One round: the global state, and the replies to it."""


@dataclass(frozen=True)
class Clients:
    """Clients that take turns on `model`, and share all of it but its frozen parameters."""

    model: nn.Module
    batches: Sequence[Iterable[Any]]
    """Each client's data."""
    loss: Callable[[nn.Module, Any], Tensor]
    learning_rate: float = 0.01

    def state(self) -> dict[str, Tensor]:
        """A copy of what is shared."""
        return {
            key: tensor.detach().clone()
            for key, tensor in self.model.state_dict(keep_vars=True).items()
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        }

    def training(self, client_id: str, state: State) -> Training:
        """Give the model to one client, holding `state`."""
        self.model.load_state_dict(state, strict=False)
        return Training(self.model, self.batches[int(client_id)])

    def train(self, client_id: str, state: State, instructions: Values) -> ClientUpdate:
        """One pass of Adam over a client's batches, with the evidence that was asked for."""
        training = self.training(client_id, state)
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(trainable, self.learning_rate)
        with record_evidence(instructions, training) as evidence:
            for batch in training.batches or ():
                self.loss(self.model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        return ClientUpdate(client_id, self.state(), 10 + int(client_id), evidence)


def classifier_clients() -> Clients:
    """Eleven clients with three classes of points. The last two have their labels shifted."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 3))
        labels = torch.arange(15) % 3
        points = torch.randn(11, 2, 15, 6) + 2 * torch.eye(6)[labels]
    batches = [[(x, (labels + (i >= 9)) % 3) for x in own] for i, own in enumerate(points)]
    return Clients(
        model, batches, lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1])
    )


class Trial:
    """One defense with the clients that it is checked on."""

    def __init__(self, defense: ConfigSource, clients: Clients | None) -> None:
        self._clients = clients or classifier_clients()
        self._start = self._clients.state()
        [(self.name, self._plugin)] = Guard.from_config([defense]).defenses.items()

    @cached_property
    def rounds(self) -> list[Exchange]:
        """A plain run, in which each round starts from the defense's own result."""
        guard, rounds = self.guard(), []
        state = guard.initial_state(self._start)
        for _ in range(ROUNDS):
            self._sent, asked = state, guard.instructions(state)
            ids = map(str, range(len(self._clients.batches)))
            rounds.append((state, [self._clients.train(id_, state, asked) for id_ in ids]))
            # The defense gets a copy, as it may be one that changes its inputs.
            state = guard.run_round(*copied(rounds[-1])).state
        # Checks on a run that was skipped throughout would pass and mean nothing.
        guard.finish()
        return rounds

    @cached_property
    def outcomes(self) -> list[Outcome]:
        """What a replay of `rounds` should give."""
        return self.replay(map(copied, self.rounds))

    def guard(self, **listed_after: Plugin) -> Guard:
        """A fresh guard, in a toolkit that offers everything."""
        guard = Guard(Config(defenses={self.name: self._plugin, **listed_after}))
        guard.attach(Host(ask_clients=self._ask, model=self._clients.model))
        return guard

    def replay(
        self, rounds: Iterable[tuple[State, Replies]], guard: Guard | None = None
    ) -> list[Outcome]:
        """Judge some rounds, by default under a fresh guard."""
        guard, outcomes = guard or self.guard(), []
        for state, updates in rounds:
            self._sent = state
            guard.instructions(state)
            outcomes.append(guard.run_round(state, updates))
        return outcomes

    def _ask(self, questions: Mapping[str, Values]) -> dict[str, Evidence]:
        return {
            id_: answer_question(question, self._clients.training(id_, self._sent))
            for id_, question in questions.items()
        }


def copied(exchange: Exchange, convert: Callable[[Tensor], Tensor] = torch.clone) -> Exchange:
    """A round with `convert` applied to every tensor of its states, and its evidence copied."""

    def each(tensors: State, function: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        return {key: function(tensor) for key, tensor in tensors.items()}

    state, updates = exchange
    return each(state, convert), [
        ClientUpdate(
            u.client_id, each(u.state, convert), u.num_examples, each(u.evidence, torch.clone)
        )
        for u in updates
    ]
