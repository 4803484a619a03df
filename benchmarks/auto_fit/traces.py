"""Simulated runs in which the truth is known, recorded so that features can be computed later."""

from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import torch
from federations import TASKS, draw_attack, draw_setting

from fedsafe_hooks import Changes, Needs, Plugin, Round, Score, Scores, State, Values, hookimpl
from fedsafe_plugins import Guard
from fedsafe_plugins.audit.log import silenced
from fedsafe_plugins.lab.federation import Federation
from fedsafe_plugins.lab.simulation import simulate
from fedsafe_plugins.lab.tasks import load_task
from fedsafe_plugins.lab.training import seeded

DATA_SETS = [*TASKS, "digits", "cifar"]
NEVER = 1000
# Runs from this seed on are of the cases that are hardest to tell apart.
FIRST_HARD = 1200

_load_task = cache(load_task)


class AskingGuard(Guard):
    """Asks for class representations, as `fedrace` would."""

    def instructions(self, global_state: State) -> Values:
        return {**super().instructions(global_state), "fedrace": {}}


class Oracle(Plugin):
    """Excludes given clients in given rounds, and keeps what it has seen."""

    absences: dict[str, Any]
    seen: list[Any]

    @property
    def needs(self) -> Needs:
        return Needs(limit=True)

    @hookimpl
    def score_clients(self, round: Round, changes: Changes) -> Scores:
        out = [id_ for id_ in changes.ids if round.number in self.absences.get(id_, ())]
        rows = torch.cat([block.clone() for _, block in changes.blocks()], dim=1)
        lengths = rows.norm(dim=1, keepdim=True).clamp(min=1e-20)
        self.seen.append(
            {
                "number": round.number,
                "state": dict(round.global_state),
                "ids": changes.ids,
                "counts": [update.num_examples for update in changes.updates],
                "lengths": lengths,
                "directions": (rows / lengths).half(),
                "evidence": [dict(update.evidence) for update in changes.updates],
                "excluded": out,
            }
        )
        return dict.fromkeys(out, Score(0))


@silenced()
def record(seed: int, data: Path, path: Path) -> None:
    """Simulate the run that `seed` draws, and save every round of it."""
    torch.set_num_threads(1)
    random, data_set = Random(seed), DATA_SETS[seed % len(DATA_SETS)]
    hard = seed >= FIRST_HARD
    setting = draw_setting(random, data_set, hard)
    task = _load_task(setting.source, data)
    kind, attack = draw_attack(random, setting, task.classes, hard)
    absences = {}
    if attacked := random.random() < (0.7 if hard else 0.85):
        # Attackers are found at once, late or never: their updates differ in each case.
        found = attack.start + random.choice([0, 0, 0, 1, 1, 2, 4, NEVER])
        absences = {str(client): range(found, NEVER) for client in range(setting.attackers)}
        attack.prepare(task)
    honest = range(setting.attackers * attacked, setting.clients)
    if len(honest) > 1 and random.random() < 0.4:
        # The updates of a site that is left out stay large. That must not count against it.
        wronged = random.choice([client for client in honest if client in setting.sites] or honest)
        first = random.randint(1, setting.rounds - 2)
        absences[str(wronged)] = range(first, first + random.choice([1, 2, 4, 8]))
    if hard and random.random() < 0.6:
        absences[str(setting.clients - 1)] = range(random.randint(1, 4), NEVER)
    oracle = Oracle(absences=absences, seen=[])
    with seeded(seed):
        federation = Federation(setting, task, seed, data)
        guard = (Guard if setting.regression else AskingGuard).from_config(
            {"defenses": [oracle], "seed": seed}
        )
        truth = {
            x.outcome.number: x.poisoned
            for x in simulate(federation, guard, attack if attacked else None)
        }
    rounds = [each | {"poisoned": truth[each["number"]]} for each in oracle.seen]
    about = {"data_set": data_set, "kind": kind, "setting": repr(setting), "attack": repr(attack)}
    torch.save(about | {"rounds": rounds}, path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)
