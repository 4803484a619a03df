"""One line a round for a person, and one in `rounds.jsonl` for a program."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from fedsafe_plugins.audit.text import shortened, visible

if TYPE_CHECKING:
    from fedsafe_hooks import Outcome, Score, Verdict

LOG_NAME = "rounds.jsonl"
LOG_VERSION = 2
MAX_NAMED = 4
BLIND_SPOTS = "this setup has blind spots."

logger = logging.getLogger("fedsafe")


def show_log() -> None:
    """A defense that works unseen is hard to tell from one that is off."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


@contextmanager
def held_back() -> Iterator[list[str]]:
    """Delay what is logged in the block, so that the blind spots that it adds come first."""
    blind_spots: list[str] = []
    held: list[logging.LogRecord] = []

    def hold(line: logging.LogRecord) -> bool:
        held.append(line)
        return False

    try:
        logger.addFilter(hold)
        yield blind_spots
        logger.removeFilter(hold)  # Twice, so that one interrupt can't leave the log silenced.
    finally:
        logger.removeFilter(hold)
        if blind_spots:
            logger.info("fedsafe: %s %s", BLIND_SPOTS, " ".join(map(visible, blind_spots)))
        for line in held:
            logger.handle(line)


def log_round(outcome: Outcome, drilling: bool) -> None:
    """Log the round's line."""
    if drilling:
        hit = ", ".join(shortened(id_) for id_, each in outcome.verdicts.items() if each.drilled)
        logger.warning("fedsafe DRILL: attacks replaced the updates of %s", hit or "nobody")
    logger.log(logging.WARNING if outcome.skip_reason else logging.INFO, "%s", summary(outcome))


@contextmanager
def silenced() -> Iterator[None]:
    """Hold back the line a round, for a program that runs many guards and reports by itself."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def summary(outcome: Outcome) -> str:
    """The round in one line."""
    line = f"fedsafe round {outcome.number}{'' if outcome.enforced else ' (monitor)'}: "
    if outcome.skip_reason:
        line += (
            f"{'skipped' if outcome.enforced else 'would skip'}, {shortened(outcome.skip_reason)}"
        )
    else:
        line += f"{len(outcome.shares)} of {len(outcome.verdicts)} replies used"
    flagged = outcome.flagged
    line += f"; {len(flagged)} flagged"
    for id_ in flagged[:MAX_NAMED]:
        reasons = "; ".join(outcome.verdicts[id_].reasons) or "no reason given"
        line += f" | {shortened(id_)}: {shortened(reasons)}"
    if len(flagged) > MAX_NAMED:
        line += f" | and {len(flagged) - MAX_NAMED} more"
    if watched := outcome.watched:
        line += f" | {len(watched)} watched, not blamed: {_some_ids(watched)}"
    return " | ".join([line, *map(shortened, outcome.notes)])


def _some_ids(ids: Sequence[str]) -> str:
    named = ", ".join(shortened(id_, 40) for id_ in ids[:MAX_NAMED])
    return f"{named} and {len(ids) - MAX_NAMED} more" if len(ids) > MAX_NAMED else named


def record(outcome: Outcome) -> dict[str, Any]:
    """The round as JSON values: its line in `rounds.jsonl`. It holds no tensor's values."""
    return {
        "version": LOG_VERSION,
        "round": outcome.number,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "mode": "enforce" if outcome.enforced else "monitor",
        "skipped": outcome.skipped,
        "skip_reason": outcome.skip_reason,
        "seconds": outcome.seconds,
        **({"notes": list(outcome.notes)} if outcome.notes else {}),
        # In every line, so that they survive whichever rounds a resume goes back on.
        **({"blind_spots": list(outcome.blind_spots)} if outcome.blind_spots else {}),
        "verdicts": {
            id_: _verdict(verdict, outcome.shares.get(id_, 0.0))
            for id_, verdict in outcome.verdicts.items()
        },
    }


def _verdict(verdict: Verdict, share: float) -> dict[str, object]:
    rare = {"connection": verdict.connection, "drilled": verdict.drilled}
    return {
        "status": verdict.status,
        "weight": verdict.weight,
        "flagged": verdict.flagged,
        "share": share,
        "reasons": list(verdict.reasons),
        "scores": {name: _score(score) for name, score in verdict.scores.items()},
        **{key: value for key, value in rare.items() if value},
    }


def _score(score: Score) -> dict[str, object]:
    numbers = {"weight": score.weight, "value": score.value, "threshold": score.threshold}
    signals = {name: _rounded(x) for name, x in score.signals.items() if math.isfinite(x)}
    rare = {"watched": score.watched, "signals": signals}
    return {
        **{key: float(x) for key, x in numbers.items() if x is not None and math.isfinite(x)},
        **{key: value for key, value in rare.items() if value},
    }


def _rounded(signal: float) -> float:
    """Three digits. The largest floats stay as they are, since they would round to infinity."""
    short = float(f"{float(signal):.3g}")
    return short if math.isfinite(short) else float(signal)
