"""One simulated run, through the same guard that users run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedsafe_hooks import Evidence, Host, Outcome, State, Values
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.hosting.client import answer_question
from fedsafe_plugins.lab.attackers import Attackers
from fedsafe_plugins.lab.attacks import Attack
from fedsafe_plugins.lab.clients import RoundClients
from fedsafe_plugins.lab.federation import Federation


@dataclass(frozen=True)
class Simulated:
    """One round's outcome, and the truth about it."""

    outcome: Outcome
    poisoned: dict[str, bool]
    """By client. An attacker that behaves after its attack has begun is left out."""
    adversaries: dict[Attack, Attackers] = field(default_factory=dict)


def simulate(
    federation: Federation,
    guard: Guard,
    attack: Attack | None,
    *,
    removed: bool = False,
    onlookers: Sequence[Attack] = (),
) -> Iterator[Simulated]:
    """Yield every round. With `removed`, the attackers never reply.

    `onlookers` see each global model and send nothing. So a trigger that adapts to the model can
    be measured in a run that it didn't poison.
    """
    setting, ids = federation.setting, federation.ids

    def ask_clients(questions: Mapping[str, Values]) -> dict[str, Evidence]:
        return {
            id_: answer_question(question, clients.training(federation.examples(ids.index(id_))))
            for id_, question in questions.items()
        }

    guard.attach(Host("the lab", ask_clients=ask_clients, clients_per_round=setting.per_round))
    state = guard.initial_state({key: x.clone() for key, x in federation.initial_state.items()})
    earlier: list[State] = []
    kept = max([1, *(site.late for site in setting.sites.values())])
    memories: dict[Attack, dict[str, Any]] = {x: {} for x in (*onlookers, attack) if x}
    for round in range(1, setting.rounds + 1):
        clients = RoundClients(federation, round, state, guard.instructions(state), earlier)
        cohort = federation.cohort(round)
        theirs = [client for client in cohort if client < setting.attackers]
        absent = theirs if removed or (attack and attack.is_on(round)) else []
        updates = [clients.train(client) for client in cohort if client not in absent]
        adversaries = {
            each: Attackers(clients, theirs, memory, guard, tuple(updates))
            for each, memory in memories.items()
        }
        for each, adversary in adversaries.items():
            if each.is_on(round):
                each.begin_round(adversary)
        known = [ids[client] for client in theirs if attack and round >= attack.start]
        poisoned = {x.client_id: False for x in updates if x.client_id not in known}
        if attack and absent and not removed:
            for update, altered in adversaries[attack].reply(attack):
                updates.append(update)
                poisoned |= {update.client_id: True} if altered else {}
        outcome = guard.run_round(state, updates)
        earlier, state = [*earlier, state][-kept:], outcome.state
        yield Simulated(outcome, poisoned, adversaries)
