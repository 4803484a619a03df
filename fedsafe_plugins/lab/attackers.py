"""The attackers of one simulated round: what they know, and how their replies are put together."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsafe_hooks import ClientUpdate, ConfigError, State
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.lab.attacks import Adversary, Attack, Trial
from fedsafe_plugins.lab.clients import RoundClients
from fedsafe_plugins.lab.tasks import Examples, Task
from fedsafe_plugins.models.classifier.head import find_head


class Attackers(Adversary):
    """The adversary of a simulation. `sampled` are its clients in this round, who collude."""

    def __init__(
        self,
        clients: RoundClients,
        sampled: Sequence[int],
        memory: dict[str, Any],
        guard: Guard | None = None,
        honest: Sequence[ClientUpdate] = (),
    ) -> None:
        self._clients, self._federation, self._sampled = clients, clients.federation, sampled
        self._guard, self._honest = guard, honest
        self._replies: Callable[[Tensor], list[ClientUpdate]] | None = None
        super().__init__(
            clients.round,
            clients.state,
            clients.earlier[-1] if clients.earlier else None,
            self._federation.setting.per_round,
            memory,
            self._federation.generator(clients.round, 0, 0),
        )

    @property
    def task(self) -> Task:
        return self._federation.task

    @cached_property
    def examples(self) -> Examples:
        clients = range(self._federation.setting.attackers)
        inputs, labels = zip(*map(self._federation.examples, clients), strict=True)
        return torch.cat(inputs), torch.cat(labels)

    @cached_property
    def honest_changes(self) -> Tensor:
        return self._changes(self._behaved)

    def model(self) -> nn.Module:
        return deepcopy(self._federation.load(self.layout.global_state)).eval()

    def accuracy(self, change: Tensor, examples: Examples) -> float:
        state = self.layout.apply(change, self.layout.global_state)
        return self._federation.accuracy(state, examples)

    def try_out(self, changes: Tensor) -> Trial:
        if not (self._guard and self._replies):
            raise ConfigError("An attack can call `try_out` only from `craft`, in `fedsafe bench`.")
        replies = self._replies(changes)
        # A judgement that is never recorded leaves no trace, so the guard is its own exact copy.
        judgement = self._guard.judge(self.layout.global_state, [*self._honest, *replies])
        judgement.review_aggregate(final=True)
        outcome = judgement.outcome()
        flagged = sum(outcome.verdicts[reply.client_id].flagged for reply in replies)
        return Trial(flagged, self.change_to(outcome.state))

    def reply(self, attack: Attack) -> list[tuple[ClientUpdate, bool]]:
        """The attackers' updates, and whether each is poisoned."""
        step = (
            partial(attack.train_step, adversary=self) if attack.overrides("train_step") else None
        )
        corrupt = [self._corrupt(client, attack) for client in self._sampled]
        trained = [self._clients.train(*x, step) for x in zip(self._sampled, corrupt, strict=True)]
        self._replies = partial(self._assemble, attack, trained)
        changes = self._changes(trained)
        crafted = attack.send(changes.clone(), self)
        poisoned = [
            not torch.equal(crafted[i], changes[i]) or bool(step or corrupt[i])
            for i in range(len(trained))
        ]
        if "honest_changes" in vars(self):  # An attack that has seen them may choose to send them.
            poisoned = (crafted != self.honest_changes).any(dim=1).tolist()
        replies = self._replies(crafted)
        return [(x, was or attack.claim != 1) for x, was in zip(replies, poisoned, strict=True)]

    def _corrupt(self, client: int, attack: Attack) -> Examples | None:
        clean = self._federation.examples(client)
        # Copies, since a client's examples serve every later run too.
        data = attack.poison((clean[0].clone(), clean[1].clone()), client, self)
        if not (isinstance(data, tuple | list) and len(data) == 2 and len(data[0]) == len(data[1])):
            raise ConfigError(
                f"{type(attack).__name__}.poison must return inputs and as many labels, as a pair."
            )
        return None if all(map(torch.equal, data, clean)) else data

    def _assemble(
        self, attack: Attack, trained: Sequence[ClientUpdate], crafted: Tensor
    ) -> list[ClientUpdate]:
        replies = []
        for i, (client, update) in enumerate(zip(self._sampled, trained, strict=True)):
            state, evidence = self.layout.apply(crafted[i], update.state), update.evidence
            if attack.below_head or attack.honest_evidence:
                evidence = self._behaved[i].evidence
            if attack.below_head:
                state |= _last_layer(self._behaved[i].state)
            count = len(self._federation.examples(client)[1]) * attack.claim
            replies.append(ClientUpdate(update.client_id, state, count, evidence))
        return replies

    @cached_property
    def _behaved(self) -> list[ClientUpdate]:
        return [self._clients.train(client) for client in self._sampled]

    def _changes(self, updates: Sequence[ClientUpdate]) -> Tensor:
        return torch.stack([self.change_to(update.state) for update in updates])


def _last_layer(state: State) -> dict[str, Tensor]:
    head = find_head(state, None)
    return {key: state[key] for key in (head.weight, head.bias) if key}
