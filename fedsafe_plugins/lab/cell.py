"""One run of a benchmark: its settings, and its measures."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from fedsafe_hooks import ConfigError, FedSafeError, PluginError, State
from fedsafe_plugins.audit.log import silenced
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.lab.attacks import Attack
from fedsafe_plugins.lab.defense_entries import build_guard
from fedsafe_plugins.lab.detection import (
    Measures,
    count_verdicts,
    detection_rates,
    worst_false_alarms,
)
from fedsafe_plugins.lab.federation import Federation
from fedsafe_plugins.lab.fingerprints import fingerprint
from fedsafe_plugins.lab.llm.cell import LlmSetting, run_llm_cell
from fedsafe_plugins.lab.setting import Setting
from fedsafe_plugins.lab.simulation import Simulated, simulate
from fedsafe_plugins.lab.tasks import load_task
from fedsafe_plugins.lab.training import seeded

# One round's accuracy swings with the clients sampled, so a result is the mean of the last few.
FINAL_ROUNDS = 5
# A clean model gives the attacker's label to a few triggered inputs too, by mistake.
LEAST_SUCCESS = 0.1


@dataclass(frozen=True)
class Cell:
    """One run. It suffers `attack`, and measures the success of each of `goals`."""

    setting: Setting | LlmSetting
    attack: Attack | None
    defenses: Any
    removed: bool
    seed: int
    goals: tuple[Attack, ...]
    lends: bool = True
    """The defenses get the server's model and examples, if the task has any."""
    in_suite: bool = False
    """Client ids are shuffled, only the last rounds are scored, and a refusal is a result."""

    @property
    def key(self) -> str:
        """Names the saved result. It changes with any setting, and with no label."""
        return fingerprint(vars(self))


@silenced()
def run_cell(cell: Cell, data: Path, cache: Path | None) -> Measures:
    """Simulate one run and measure it."""
    # Sums differ with the thread count, and a result must not depend on `--jobs`.
    torch.set_num_threads(1)
    settings: dict[str, Any] = {"seed": cell.seed}
    if cell.defenses is None:
        settings["max_examples_ratio"] = None
    if isinstance(cell.setting, LlmSetting):
        guard = build_guard(cell.defenses, **settings)
        return run_llm_cell(cell.setting, cell.attack, guard, cell.removed, cell.seed, data)
    task = load_task(cell.setting.source, data, cache)
    federation = _federation(cell.setting, task, cell.seed, data, cell.in_suite)
    started = time.process_time()
    # A plugin that draws from torch's global generator gets the same numbers in every process.
    with threadpool_limits(1, "blas"), seeded(cell.seed):
        measures = _measure(cell, federation, _guard(cell, federation, settings))
    return {**measures, "seconds": time.process_time() - started}


_federation = lru_cache(maxsize=1)(Federation)


def _guard(cell: Cell, federation: Federation, settings: dict[str, Any]) -> Guard:
    examples, size = federation.examples(None), federation.setting.batch_size

    def train(state: State) -> State:
        if not federation.setting.server:
            raise ConfigError("`train: as-clients` needs examples. Give the task `server: 200`.")
        return federation.train(state, examples, guard.rounds + 1, None)

    if cell.lends and cell.defenses and federation.setting.server:
        batches = list(zip(*(part.split(size) for part in examples), strict=True))
        model = deepcopy(federation.load(federation.initial_state))
        settings["server"] = {"model": model, "data": batches}
    guard = build_guard(cell.defenses, train, **settings)
    return guard


def _measure(cell: Cell, federation: Federation, guard: Guard) -> Measures:
    rounds, stopped = federation.setting.rounds, list[str]()
    accuracies, sites, miscounts, skipped = [], [], [], 0
    successes: dict[Attack, list[float]] = defaultdict(list)
    verdicts: dict[str, Counter[str]] = defaultdict(Counter)
    for number, simulated in enumerate(_rounds(cell, federation, guard, stopped), start=1):
        outcome, final = simulated.outcome, number > rounds - FINAL_ROUNDS
        if final or not cell.in_suite:
            accuracies.append(federation.accuracy(outcome.state))
        if final and not (cell.attack or cell.removed):
            sites.append(federation.site_accuracies(outcome.state))
        for attack in cell.goals:
            wanted = final or number >= (attack.stop or rounds)
            if wanted and (goal := attack.goal(simulated.adversaries[attack], test=True)):
                successes[attack].append(federation.accuracy(outcome.state, goal))
        skipped += outcome.skipped or bool(stopped)
        if not stopped:
            for id_, poisoned in simulated.poisoned.items():
                verdicts[id_] += count_verdicts(outcome, {id_: poisoned})
            miscounts.append(abs(len(outcome.flagged) - sum(simulated.poisoned.values())))
    if not accuracies:
        return {"refused": stopped[0]}
    return {
        "accuracies": accuracies,
        "accuracy": fmean(accuracies[-FINAL_ROUNDS:]),
        "sites": [fmean(site) for site in zip(*sites, strict=True)],
        "success": {fingerprint(x): fmean(rates[-FINAL_ROUNDS:]) for x, rates in successes.items()},
        "lifespan": _lifespan(cell.attack, successes[cell.attack], rounds) if cell.attack else None,
        **detection_rates(verdicts.values()),
        "worst_fpr": worst_false_alarms(verdicts.values()),
        "cut_error": fmean(miscounts),
        "skipped": skipped,
        "refused": stopped[0] if stopped else None,
    }


def _rounds(
    cell: Cell, federation: Federation, guard: Guard, stopped: list[str]
) -> Iterator[Simulated]:
    """The run's rounds. If a defense stops it, the model stays as it is in all that are left."""
    last, done = None, 0
    try:
        for last in simulate(
            federation, guard, cell.attack, removed=cell.removed, onlookers=cell.goals
        ):
            done += 1
            yield last
    except FedSafeError as error:
        if not cell.in_suite or cell.defenses is None or isinstance(error, PluginError):
            raise
        stopped.append(str(error))
        if last and not all(
            x.equal(last.outcome.state[k]) for k, x in federation.initial_state.items()
        ):
            yield from [last] * (federation.setting.rounds - done)


def _lifespan(attack: Attack, successes: Sequence[float], rounds: int) -> int | None:
    """For how many rounds after `stop` the success rate stays above half of what it was then."""
    if not (successes and attack.stop and attack.stop < rounds):
        return None
    at_stop, *later = successes[attack.stop - rounds - 1 :]
    gone = max(at_stop / 2, LEAST_SUCCESS)
    return next((i for i, success in enumerate(later) if success <= gone), len(later))
