"""Running a grid's cells in parallel, saving each as it finishes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import joblib
import torch

from fedsafe_plugins.audit.log import silenced
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.lab.detection import Measures, count_verdicts, detection_rates
from fedsafe_plugins.lab.federation import Federation, Setting
from fedsafe_plugins.lab.fingerprints import fingerprint
from fedsafe_plugins.lab.grid import Cell
from fedsafe_plugins.lab.inputs import input_fingerprints
from fedsafe_plugins.lab.llm.cell import LlmSetting, run_llm_cell
from fedsafe_plugins.lab.simulation import simulate
from fedsafe_plugins.lab.tasks import load_task
from fedsafe_plugins.storage.codec import read_file, write_file

CELL_FORMAT, CELL_VERSION = "bench cell", 1
# One round's accuracy swings with the clients sampled, so a result is the mean of the last few.
FINAL_ROUNDS = 5


def run_cells(
    cells: Sequence[Cell], data: Path, output: Path, jobs: int, on_progress: Callable[[int], None]
) -> tuple[dict[str, Measures], int]:
    """Results by cell key, and how many were reused from `output`.

    A saved result is reused only if its code and its data are still the same.
    """
    paths = {cell.key: output / "cells" / f"{cell.key}.safetensors" for cell in cells}
    cache = output / "cache"
    # The data may have changed since this process last read it.
    load_task.cache_clear()
    inputs = input_fingerprints(cells, data, output, cache)
    saved = {key: _read(path).get("inputs") for key, path in paths.items() if path.exists()}
    waiting = [cell for cell in cells if saved.get(cell.key) != inputs[cell.key]]
    # Cells of one task and seed share training, if they run close together.
    settings = list(dict.fromkeys(cell.setting for cell in cells))
    waiting.sort(key=lambda cell: (settings.index(cell.setting), cell.seed))
    reused = len(cells) - len(waiting)
    on_progress(reused)
    # Encode here first, or every worker would do it at once.
    for cell in waiting:
        if isinstance(cell.setting, Setting):
            task = load_task(cell.setting.source, data, cache)
            for attack in cell.goals:
                attack.prepare(task)
    parallel = joblib.Parallel(jobs, batch_size=1)
    # Ray's backend can't yield results as they come, so the workers save and joblib counts.
    parallel.print_progress = lambda: on_progress(reused + parallel.n_completed_tasks)
    run = joblib.delayed(_run_and_save)
    parallel(run(cell, data, cache, paths[cell.key], inputs[cell.key]) for cell in waiting)
    return {key: _read(path) for key, path in paths.items()}, reused


def _read(path: Path) -> Measures:
    return read_file(path, CELL_FORMAT, CELL_VERSION)


def _run_and_save(cell: Cell, data: Path, cache: Path, path: Path, inputs: str) -> None:
    write_file(path, CELL_FORMAT, CELL_VERSION, {**run_cell(cell, data, cache), "inputs": inputs})


@silenced()
def run_cell(cell: Cell, data: Path, cache: Path | None) -> Measures:
    """Simulate one run and measure it."""
    # Sums differ with the thread count, and a result must not depend on `--jobs`.
    torch.set_num_threads(1)
    config = {"defenses": cell.defenses or [], "seed": cell.seed}
    if cell.defenses is None and not cell.removed:
        config["max_examples_ratio"] = None
    guard = Guard.from_config(config)
    if isinstance(cell.setting, LlmSetting):
        return run_llm_cell(cell.setting, cell.attack, guard, cell.removed, cell.seed, data)
    task = load_task(cell.setting.source, data, cache)
    federation = Federation(cell.setting, task, cell.seed)
    goals = {fingerprint(attack): goal for attack in cell.goals if (goal := attack.goal(task))}
    accuracies, counts, miscounts = [], [], []
    successes: dict[str, list[float]] = {name: [] for name in goals}
    for poisoned, outcome in simulate(federation, guard, cell.attack, removed=cell.removed):
        accuracies.append(federation.accuracy(outcome.state, task.test))
        if outcome.number > cell.setting.rounds - FINAL_ROUNDS:
            for name, goal in goals.items():
                successes[name].append(federation.accuracy(outcome.state, goal))
        counts.append(count_verdicts(outcome, poisoned))
        miscounts.append(abs(len(outcome.flagged) - sum(poisoned.values())))
    return {
        "accuracies": accuracies,
        "accuracy": fmean(accuracies[-FINAL_ROUNDS:]),
        "success": {name: fmean(values) for name, values in successes.items()},
        **detection_rates(counts),
        "cut_error": fmean(miscounts),
    }
