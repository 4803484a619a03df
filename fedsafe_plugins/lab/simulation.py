"""One simulated run, through the same guard that users run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import joblib
import torch

from fedsafe_hooks import ClientUpdate, Evidence, Host, Layout, Outcome, State, Training, Values
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.hosting.client import answer_question, record_evidence
from fedsafe_plugins.lab.attacks import Attack
from fedsafe_plugins.lab.attacks.base import trained_statistics
from fedsafe_plugins.lab.federation import Federation
from fedsafe_plugins.lab.tasks import Examples
from fedsafe_plugins.models.classifier.head import find_head

# Evidence and validation read the data in batches of this size.
READING_BATCH = 1024
REMEMBERED_VALUES = 300_000_000

_TRAINED: dict[object, State] = {}


def simulate(
    federation: Federation, guard: Guard, attack: Attack | None, *, removed: bool = False
) -> Iterator[tuple[dict[str, bool], Outcome]]:
    """Yield which clients' replies were poisoned, and the outcome, for every round.

    An attacker that happens to act honestly is left out of the first. With `removed`, the
    attackers never reply.
    """
    setting, state = federation.setting, federation.initial_state

    def ask_clients(questions: Mapping[str, Values]) -> dict[str, Evidence]:
        return {
            id_: answer_question(
                question, _training(federation, state, federation.examples(int(id_)))
            )
            for id_, question in questions.items()
        }

    guard.attach(Host("the lab", ask_clients=ask_clients, clients_per_round=setting.per_round))
    for round in range(1, setting.rounds + 1):
        clients = RoundClients(federation, round, state, guard.instructions(state))
        cohort = federation.cohort(round)
        attacking = removed or (attack is not None and round >= attack.start)
        attackers = [client for client in cohort if attacking and client < setting.attackers]
        updates = [clients.train(client) for client in cohort if client not in attackers]
        poisoned = {update.client_id: False for update in updates}
        if attack and attackers and not removed:
            for update, altered in clients.attack(attackers, attack):
                updates.append(update)
                if altered:
                    poisoned[update.client_id] = True
        outcome = guard.run_round(state, updates)
        state = outcome.state
        yield poisoned, outcome


@dataclass(frozen=True)
class RoundClients:
    """What clients answer in one round."""

    federation: Federation
    round: int
    state: State
    instructions: Values

    def attack(self, attackers: list[int], attack: Attack) -> list[tuple[ClientUpdate, bool]]:
        """The updates of the round's attackers, who collude, and whether each is poisoned."""
        federation, layout = self.federation, Layout(self.state)
        generator, start = federation.generator(self.round, 0, 0), layout.flatten(self.state)
        clean = [federation.examples(client) for client in attackers]
        data = [
            attack.poison(examples, federation.task, client, generator)
            for client, examples in zip(attackers, clean, strict=True)
        ]
        corrupt = [
            None if all(map(torch.equal, a, b)) else a for a, b in zip(data, clean, strict=True)
        ]
        trained = [self.train(*pair) for pair in zip(attackers, corrupt, strict=True)]
        changes = torch.stack([layout.flatten(update.state) for update in trained]) - start
        crafted = attack.send(changes, federation.setting.per_round, generator)
        replies = []
        for i, (client, update) in enumerate(zip(attackers, trained, strict=True)):
            change = crafted[i]
            state, evidence = layout.apply(change, update.state), update.evidence
            if attack.below_head or attack.honest_evidence:
                behaved = self.train(client)
                evidence = behaved.evidence
                if attack.below_head:
                    head = find_head(self.state, None)
                    state.update(
                        {key: behaved.state[key] for key in (head.weight, head.bias) if key}
                    )
            state |= trained_statistics(update.state)
            sent = ClientUpdate(update.client_id, state, len(clean[i][1]) * attack.claim, evidence)
            replies.append((sent, bool(corrupt[i]) or not torch.equal(change, changes[i])))
        return replies

    def train(self, client: int, corrupt: Examples | None = None) -> ClientUpdate:
        """A client's update from its own data, or from `corrupt`."""
        examples = corrupt or self.federation.examples(client)
        training = _training(self.federation, self.state, examples)
        # Runs that exclude the same clients pass through the same states, and share this work.
        key = (self._fingerprint, client, corrupt and joblib.hash([t.numpy() for t in corrupt]))
        with record_evidence(self.instructions, training) as evidence:
            state = _TRAINED.pop(key, None) or self.federation.train(
                self.state, examples, self.round, client
            )
        _TRAINED[key] = state
        while len(_TRAINED) * sum(tensor.numel() for tensor in state.values()) > REMEMBERED_VALUES:
            del _TRAINED[next(iter(_TRAINED))]
        return ClientUpdate(str(client), state, len(examples[1]), evidence)

    @cached_property
    def _fingerprint(self) -> object:
        state = joblib.hash([tensor.numpy() for tensor in self.state.values()])
        federation = self.federation
        return federation.task, federation.setting, federation.seed, self.round, state


def _training(federation: Federation, state: State, examples: Examples) -> Training:
    batches = list(zip(*(part.split(READING_BATCH) for part in examples), strict=True))
    return Training(federation.load(state), batches)
