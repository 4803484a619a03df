"""Running a grid's cells in parallel, saving each as it finishes."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import joblib

from fedsafe_plugins.lab.cell import Cell, run_cell
from fedsafe_plugins.lab.detection import Measures
from fedsafe_plugins.lab.inputs import input_fingerprints
from fedsafe_plugins.lab.setting import Setting
from fedsafe_plugins.lab.tasks import load_task
from fedsafe_plugins.storage.codec import read_file, write_file

CELL_FORMAT, CELL_VERSION = "bench cell", 1


def run_cells(
    cells: Sequence[Cell], data: Path, output: Path, jobs: int, on_progress: Callable[[int], None]
) -> tuple[dict[str, Measures], int]:
    """Results by cell key, and how many were reused from `output`.

    A saved result is reused only if its code and its data are still the same.
    """
    by_key = {cell.key: cell for cell in cells}
    paths = {key: output / "cells" / f"{key}.safetensors" for key in by_key}
    cache = output / "cache"
    # The data may have changed since this process last read it.
    load_task.cache_clear()
    inputs = input_fingerprints(cells, data, output, cache)
    saved = {key: _read(path).get("inputs") for key, path in paths.items() if path.exists()}
    # Cells of one task and seed share training, if they run close together.
    settings = {x: place for place, x in enumerate(dict.fromkeys(cell.setting for cell in cells))}
    waiting = sorted(
        (cell for key, cell in by_key.items() if saved.get(key) != inputs[key]),
        key=lambda cell: (settings[cell.setting], cell.seed),
    )
    reused = len(by_key) - len(waiting)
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
    with warnings.catch_warnings():
        # joblib replaces a worker that has grown, as one does with each new task. No cell is lost.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
        parallel(run(cell, data, cache, paths[cell.key], inputs[cell.key]) for cell in waiting)
    return {key: _read(path) for key, path in paths.items()}, reused


def _read(path: Path) -> Measures:
    return read_file(path, CELL_FORMAT, CELL_VERSION)


def _run_and_save(cell: Cell, data: Path, cache: Path, path: Path, inputs: str) -> None:
    write_file(path, CELL_FORMAT, CELL_VERSION, {**run_cell(cell, data, cache), "inputs": inputs})
