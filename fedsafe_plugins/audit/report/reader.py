"""Reading `rounds.jsonl` into columns, also while a run is writing it."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from math import nan
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from fedsafe_hooks import FedSafeError
from fedsafe_plugins.audit.format import STATUSES, LoggedRound
from fedsafe_plugins.audit.log import LOG_NAME, LOG_VERSION
from fedsafe_plugins.audit.text import shortened

_VERDICT = np.dtype(
    [
        ("round", "i4"),
        ("client", "i4"),
        ("note", "i4"),
        ("status", "u1"),
        ("flagged", "?"),
        ("drilled", "?"),
        ("weight", "f8"),
        ("share", "f8"),
    ]
)
_LINE = TypeAdapter(LoggedRound)

Note = tuple[str | None, tuple[str, ...]]
"""The text of a verdict: its connection and its reasons."""


class RoundFacts(NamedTuple):
    """What is known of a round as a whole."""

    number: int
    time: str
    mode: str
    skip_reason: str | None
    seconds: float
    notes: list[str]
    blind_spots: list[str]
    version: int


@dataclass(frozen=True)
class RunLog:
    """A log as columns, whose size follows the verdicts and not clients x rounds."""

    rounds: list[RoundFacts]
    ids: list[str]
    notes: list[Note]
    verdicts: NDArray[Any]
    """In order of rounds. `round`, `client` and `note` are places in the lists above, and
    `status` is one in `STATUSES`."""
    scores: dict[str, NDArray[np.float64]]
    """By defense, the weight, value and threshold of each verdict; NaN where there is none."""
    signals: dict[tuple[str, str], NDArray[np.float64]]
    """By defense and signal, the score of each verdict; NaN where there is none."""
    replaced_rounds: int


class _Parsed(NamedTuple):
    facts: RoundFacts
    verdicts: NDArray[Any]
    scores: dict[str, NDArray[np.float64]]
    signals: dict[tuple[str, str], NDArray[np.float64]]


def log_path(run: Path) -> Path:
    """The log that is meant by a run's `output_dir`, or by a log's own path."""
    return run if os.path.isfile(run) or run.name == LOG_NAME else run / LOG_NAME


def read_log(run: Path) -> RunLog:
    """Read a log, or the one in a run's `output_dir`."""
    path = log_path(run)
    ids: dict[str, int] = defaultdict(count().__next__)
    notes: dict[Note, int] = defaultdict(count().__next__)
    kept: list[_Parsed] = []
    replaced = 0
    for record in _records(path):
        # A run that went back to a saved state abandoned the rounds after that state.
        while kept and kept[-1].facts.number >= record["round"]:
            kept.pop()
            replaced += 1
        kept.append(_parse(record, len(kept), ids, notes))
    if not kept:
        raise FedSafeError(f"{path} holds no finished round yet. Try again after the first round.")
    verdicts = np.concatenate([parsed.verdicts for parsed in kept])
    seen, verdicts["client"] = np.unique(verdicts["client"], return_inverse=True)
    scores: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.full((len(verdicts), 3), nan))
    signals: dict[tuple[str, str], Any] = defaultdict(lambda: np.full(len(verdicts), nan))
    start = 0
    for parsed in kept:
        for name, rows in parsed.scores.items():
            scores[name][start + rows[:, 0].astype(int)] = rows[:, 1:]
        for key, column in parsed.signals.items():
            signals[key][start : start + len(column)] = column
        start += len(parsed.verdicts)
    names = list(ids)
    rounds = [parsed.facts for parsed in kept]
    return RunLog(
        rounds,
        [names[i] for i in seen],
        list(notes),
        verdicts,
        dict(scores),
        dict(signals),
        replaced,
    )


def _parse(record: LoggedRound, place: int, ids: dict[str, int], notes: dict[Note, int]) -> _Parsed:
    rows = []
    scores = defaultdict(list)
    signals: dict[tuple[str, str], list[float]] = defaultdict(
        lambda: [nan] * len(record["verdicts"])
    )
    for row, (id_, verdict) in enumerate(record["verdicts"].items()):
        rows.append(
            (
                place,
                ids[id_],
                notes[verdict.get("connection"), tuple(verdict["reasons"])],
                STATUSES.index(verdict["status"]),
                verdict["flagged"],
                verdict.get("drilled", False),
                verdict["weight"],
                verdict["share"],
            )
        )
        for name, score in verdict["scores"].items():
            scores[name].append(
                (row, score["weight"], score.get("value", nan), score.get("threshold", nan))
            )
            for signal, value in score.get("signals", {}).items():
                signals[name, signal][row] = value
    facts = RoundFacts(
        record["round"],
        record["time"],
        record["mode"],
        record["skip_reason"],
        record["seconds"],
        record.get("notes", []),
        record.get("blind_spots", []),
        record["version"],
    )
    columns = {name: np.array(numbers, np.float64) for name, numbers in scores.items()}
    return _Parsed(
        facts, np.array(rows, _VERDICT), columns, {key: np.array(x) for key, x in signals.items()}
    )


def _records(path: Path) -> Iterator[LoggedRound]:
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                finished = line.endswith(b"\n")
                try:
                    if line.strip():
                        yield _decode(line, path)
                except (ValueError, RecursionError) as error:
                    if finished:
                        raise FedSafeError(
                            f"Line {number} of {path} is damaged ({_cause(error)}). Restore the "
                            "file, or report on a copy without that line."
                        ) from error
                # Reading on could meet the rest of this line, as the server writes it.
                if not finished:
                    return
    except (FileNotFoundError, NotADirectoryError) as error:
        raise FedSafeError(
            f"There is no {LOG_NAME} in {path.parent}. Give the folder that the run's config "
            "names as output_dir; without that key a run keeps no log."
        ) from error
    except OSError as error:
        raise FedSafeError(f"Can't read {path}: {error.strerror}.") from error


def _decode(line: bytes, path: Path) -> LoggedRound:
    record = json.loads(line)
    version = record.get("version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > LOG_VERSION:
        raise FedSafeError(
            f"{path} has format version {version}, and this fedsafe-plugins reads up to "
            f"{LOG_VERSION}. Upgrade to read it."
        )
    return _LINE.validate_python(record, strict=True)


def _cause(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return "it isn't JSON"
    first = error.errors()[0]
    return f"{shortened('.'.join(map(str, first['loc'])) or 'the line', 80)}: {first['msg']}"
