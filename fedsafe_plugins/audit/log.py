"""One line a round for a person, and one in `rounds.jsonl` for a program."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from fedsafe_plugins.audit.text import shortened

if TYPE_CHECKING:
    from fedsafe_hooks import Outcome, Score, Verdict

LOG_NAME = "rounds.jsonl"
LOG_VERSION = 1
MAX_NAMED = 4

logger = logging.getLogger("fedsafe")


def show_log() -> None:
    """A defense that works unseen is hard to tell from one that is off."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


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
    return " | ".join([line, *map(shortened, outcome.notes)])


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
        "scores": {name: _numbers(score) for name, score in verdict.scores.items()},
        **{key: value for key, value in rare.items() if value},
    }


def _numbers(score: Score) -> dict[str, float]:
    numbers = {"weight": score.weight, "value": score.value, "threshold": score.threshold}
    return {key: float(x) for key, x in numbers.items() if x is not None and math.isfinite(x)}
