"""A grid of tasks, attacks, defenses and seeds, read from one file and spread into cells."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt

from fedsafe_hooks import ConfigError, Options
from fedsafe_plugins.config.files import parse_file
from fedsafe_plugins.lab.attacks import Attack, build_attack
from fedsafe_plugins.lab.cell import Cell
from fedsafe_plugins.lab.defense_entries import build_guard, sized_for
from fedsafe_plugins.lab.display import NO_DEFENSE, REMOVED
from fedsafe_plugins.lab.llm.cell import Harmful, LlmSetting
from fedsafe_plugins.lab.setting import Setting


class Grid(Options):
    """Each mapping goes from a label in the table to its settings. A null attack is no attack."""

    tasks: dict[str, dict[str, Any]] = Field(min_length=1)
    attacks: dict[str, str | dict[str, Any] | None] = Field(min_length=1)
    defenses: dict[str, Any] = Field(default_factory=dict)
    seeds: list[NonNegativeInt] = Field(default=[1, 12, 123], min_length=1)


@dataclass(frozen=True)
class Row:
    """One line of the results, and the cell that gives it. Rows may share a cell."""

    task: str
    attack: str
    defense: str
    goal: Attack | None
    cell: Cell


def read_grids(path: Path) -> list[Row]:
    """Read a grid, or a list of grids, and check all of it before anything runs."""
    try:
        content = parse_file(path)
        grids: list[Any] = content if isinstance(content, list) else [content]
        if not all(isinstance(grid, Mapping) for grid in grids):
            raise ConfigError("A grid is a mapping of tasks, attacks, defenses and seeds.")
        rows = [row for grid in grids for row in _rows(Grid(**grid))]
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error
    unique = {(row.task, row.attack, row.defense, row.cell.seed): row for row in rows[::-1]}
    # With the attackers removed all attacks give the same run, which measures all their goals.
    goals: dict[Options, dict[Attack, None]] = {}
    for row in rows:
        if row.goal:
            goals.setdefault(row.cell.setting, {})[row.goal] = None
    return [
        replace(row, cell=replace(row.cell, goals=tuple(goals.get(row.cell.setting, ()))))
        if row.cell.removed
        else row
        for row in rows
        if unique[row.task, row.attack, row.defense, row.cell.seed] is row
    ]


def _rows(grid: Grid) -> list[Row]:
    settings = {
        label: LlmSetting(**task) if "llm" in task else Setting(**task)
        for label, task in grid.tasks.items()
    }
    attacks = {
        label: build_attack(attack) if attack else None for label, attack in grid.attacks.items()
    }
    for label, defenses in grid.defenses.items():
        if label in (NO_DEFENSE, REMOVED):
            raise ConfigError(f"{label!r} is in every table already. Choose another label.")
        build_guard(sized_for(defenses, per_round=1))
    rows = []
    for (task, setting), (label, attack) in product(settings.items(), attacks.items()):
        if attack and isinstance(attack, Harmful) != isinstance(setting, LlmSetting):
            raise ConfigError(
                f"{label!r} doesn't fit {task!r}: `harmful` is for `llm` tasks alone."
            )
        if attack and isinstance(setting, Setting):
            setting.check_attack(label, attack.start)
        for defense, seed in product([NO_DEFENSE, REMOVED, *grid.defenses], grid.seeds):
            removed = defense == REMOVED and attack is not None
            suffered = None if removed else attack
            goals = (suffered,) if suffered else ()
            defenses = sized_for(grid.defenses.get(defense), setting.per_round or setting.clients)
            cell = Cell(setting, suffered, defenses, removed, seed, goals)
            rows.append(Row(task, label, defense, attack, cell))
    return rows
