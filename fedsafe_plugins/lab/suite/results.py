"""A suite's results, and the CSV file that holds them."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedsafe_hooks import ConfigError, Options
from fedsafe_plugins.lab.display import escape_formula, unescape_formula
from fedsafe_plugins.lab.suite.definition import Half, Honest, Kind
from fedsafe_plugins.models.llm.tables import table_records
from fedsafe_plugins.storage.atomic import write_atomically


class Result(Options):
    """One defense in one case. The measures are in percent, or percentage points."""

    half: Half
    family: str
    federation: str
    attack: str
    kind: Kind | Honest
    seed: int
    defense: str
    server: bool
    """The defense had the server's model and examples."""
    counts: bool
    """The case is honest, or its attack does damage when there is no defense."""
    refused: bool
    damage: float
    accuracy: float
    success: float | None = None
    caught: float | None = None
    false_alarms: float | None = None
    worst_client: float | None = None
    skipped: int | None = None
    lifespan: int | None = None

    @property
    def cell(self) -> tuple[str, str, str, int]:
        """What the results of different defenses have in common."""
        return self.family, self.federation, self.attack, self.seed


def write_csv(path: Path, headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a table whose text stays text in a spreadsheet. Yes and no are 1 and 0."""

    def field(value: object) -> object:
        if isinstance(value, str):
            return escape_formula(value)
        return int(value) if isinstance(value, bool) else value

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([headings, *(map(field, row) for row in rows)])
    write_atomically(path, text.getvalue().encode())


def write_results(path: Path, results: Sequence[Result]) -> None:
    """Write one line for each result."""
    write_csv(path, Result.model_fields, (dict(result).values() for result in results))


def read_results(path: Path) -> list[Result]:
    """Read what `write_results` wrote, also after a spreadsheet has saved it."""
    results, place = [], ""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for line, row in table_records(text, {"defense", "damage"}.issubset, "defense and damage"):
            place = f", {line}"
            given = {key: x for key in Result.model_fields if (x := row.get(key, "").strip())}
            fields: dict[str, Any] = {key: unescape_formula(x) for key, x in given.items()}
            results.append(Result(**fields))
        if not results:
            raise ValueError("it has no results")
    except (OSError, ValueError, csv.Error, ConfigError) as error:
        raise ConfigError(
            f"Can't read {path}{place}: {str(error).rstrip('.')}. Name a results.csv from "
            "`fedsafe suite run`, as UTF-8 text."
        ) from error
    return results
