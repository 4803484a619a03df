"""One line a round for a person, and one in `rounds.jsonl` for a program."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path

from fedsafe_hooks import ConfigError, FedSafeError, Outcome, Plugin, Round, Score, hookimpl

LOG_NAME = "rounds.jsonl"
LOG_VERSION = 1
MAX_NAMED = 4
MAX_TEXT = 160

logger = logging.getLogger("fedsafe")


class RoundLog(Plugin):
    """Logs verdicts, and never a tensor's values. Every guard has one."""

    output_dir: Path | None = None

    @hookimpl
    def start_run(self, round: Round) -> None:
        # A defense that works unseen is hard to tell from one that is off.
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
        if self.output_dir:
            path = self.output_dir / LOG_NAME
            _append(path, "")
            if round.number == 1 and path.stat().st_size:
                raise ConfigError(f"{path} is another run's log. Move it, or change output_dir.")

    @hookimpl
    def post_round(self, outcome: Outcome) -> None:
        level = logging.WARNING if outcome.skip_reason else logging.INFO
        logger.log(level, "%s", summary(outcome))
        if self.output_dir:
            _append(self.output_dir / LOG_NAME, json.dumps(_record(outcome)) + "\n")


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
            f"{'skipped' if outcome.enforced else 'would skip'}, {printable(outcome.skip_reason)}"
        )
    else:
        line += f"{len(outcome.shares)} of {len(outcome.verdicts)} replies used"
    flagged = outcome.flagged
    line += f"; {len(flagged)} flagged"
    for id_ in flagged[:MAX_NAMED]:
        line += f" | {printable(id_)}: {printable('; '.join(outcome.verdicts[id_].reasons))}"
    if len(flagged) > MAX_NAMED:
        line += f" | and {len(flagged) - MAX_NAMED} more"
    return line


def printable(text: str) -> str:
    """Shorten a client's text, and escape whatever would steer a terminal or fake a line."""
    text = text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "..."
    return text if text.isprintable() else repr(text)


def _record(outcome: Outcome) -> dict[str, object]:
    return {
        "version": LOG_VERSION,
        "round": outcome.number,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "mode": "enforce" if outcome.enforced else "monitor",
        "skipped": outcome.skipped,
        "skip_reason": outcome.skip_reason,
        "seconds": outcome.seconds,
        "verdicts": {
            id_: {
                "status": verdict.status,
                "weight": verdict.weight,
                "flagged": verdict.flagged,
                "share": outcome.shares.get(id_, 0.0),
                "reasons": verdict.reasons,
                "scores": {name: _numbers(score) for name, score in verdict.scores.items()},
            }
            for id_, verdict in outcome.verdicts.items()
        },
    }


def _numbers(score: Score) -> dict[str, float]:
    numbers = {"weight": score.weight, "value": score.value, "threshold": score.threshold}
    return {key: float(x) for key, x in numbers.items() if x is not None and math.isfinite(x)}


def _append(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise FedSafeError(f"Can't write {path}: {error.strerror}. Check output_dir.") from error
