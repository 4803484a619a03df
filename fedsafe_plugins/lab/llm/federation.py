"""Many runs of one federation side by side, sharing whatever training they have in common."""

import hashlib
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Literal

from fedsafe_hooks import ClientUpdate, Host, State, Values
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.lab.detection import count_verdicts
from fedsafe_plugins.lab.llm.clients import HONEST, LlmClients
from fedsafe_plugins.storage.codec import pack

Role = Literal["removed", "enforced", "watching"]


@dataclass
class LlmRun:
    """One guard against one attack, whose attackers are the clients with the lowest numbers.

    `removed` never hears from the attackers. `watching` judges everybody, and then goes on as
    `removed` does, so that any number of them cost one federation's training.
    """

    name: str
    role: Role
    guard: Guard
    attack: str
    attackers: int
    state: State = field(default_factory=dict, repr=False)
    rounds: list[Counter[str]] = field(default_factory=list)
    """Each round's counts of replies: `caught`, `missed`, `accused` and `cleared`."""


def digest(values: Values) -> str:
    """A name for tensors and JSON values, the same for equal ones."""
    return hashlib.sha256(pack(values)).hexdigest()


def start_runs(runs: Sequence[LlmRun], clients: LlmClients, start: State) -> None:
    """Lend each guard the model, and start all from one adapter, which a defense may choose."""
    for run in runs:
        model = clients.model
        run.guard.attach(Host("llm-bench", model=model.network, prompt_template=model.template))
        start = run.guard.initial_state(start)
    for run in runs:
        run.state = start


def play_round(runs: Sequence[LlmRun], clients: LlmClients, number: int, per_round: int) -> None:
    """Take every run through round `number`."""
    sampled = random.Random(f"{clients.seed}/{number}").sample(range(clients.count), per_round)
    by_state = defaultdict(list)
    for run in runs:
        by_state[digest(run.state)].append(run)
    for group in by_state.values():
        _play_from_one_state(group, clients, number, sampled)


def _play_from_one_state(
    runs: Sequence[LlmRun], clients: LlmClients, number: int, sampled: Sequence[int]
) -> None:
    state = runs[0].state
    instructions = [run.guard.instructions(state) for run in runs]
    asked = {digest(values): values for values in instructions if values}
    reply = cache(partial(clients.reply, number=number, state=state, asked=asked))
    for run, values in zip(runs, instructions, strict=True):
        key, updates, poisoned = digest(values), [], {}
        for client in sampled:
            attacks = client < run.attackers
            if not (attacks and run.role == "removed"):
                trained, evidence = reply(client, run.attack if attacks else HONEST)
                updates.append(ClientUpdate(str(client), trained, 1, evidence.get(key, {})))
                poisoned[str(client)] = attacks
        outcome = run.guard.run_round(state, updates)
        run.rounds.append(count_verdicts(outcome, poisoned))
        if run.role == "watching":
            kept = [update for update in updates if not poisoned[update.client_id]]
            outcome = Guard.from_config([]).run_round(state, kept)
        run.state = outcome.state
