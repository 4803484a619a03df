"""Which of a log's replies say something about the threshold, and what is known of each."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsafe_hooks import FedSafeError
from fedsafe_plugins.audit.report.reader import RunLog
from fedsafe_plugins.audit.text import shortened, visible

# The defenses whose score is a suspicion, which flags a reply once it reaches their `threshold`.
DEFENSES = ("auto", "fedrace")
# Keeps the arithmetic finite. No useful threshold comes near it.
MAX_SUSPICION = 1e6

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Evidence:
    """Each array has one entry per verdict of the log. The three masks don't overlap."""

    run: RunLog
    defense: str
    suspicion: NDArray[np.float64]
    ordinary: Mask
    """Replies that aren't known to be attacks."""
    drilled: Mask
    bad: Mask
    vouched: Mask
    """By client: whether the operator says that it is honest."""
    rounds: Mask
    """By round: whether it has suspicion scores."""
    logged_threshold: float
    overruled: int
    """How many clients are left out because the run blocked or trusted them."""

    @property
    def client(self) -> NDArray[Any]:
        """Each verdict's place in `run.ids`."""
        return self.run.verdicts["client"]

    def per_client(self, chosen: Mask) -> NDArray[Any]:
        """How many of the chosen replies each client sent."""
        return np.bincount(self.client[chosen], minlength=len(self.run.ids))


def gather(
    run: RunLog, defense: str | None, honest: Iterable[str], bad: Iterable[str], all_honest: bool
) -> Evidence:
    """Sort the replies. `honest` and `bad` name the clients that the operator is sure of."""
    defense = _choose(run, defense)
    verdicts, size = run.verdicts, len(run.ids)
    client, round, drilled = verdicts["client"], verdicts["round"], verdicts["drilled"]
    weight, value, threshold = run.scores[defense].T
    rounds = _rounds_with_signals(run, defense)
    scored = rounds[round] & np.isfinite(value) & np.isfinite(threshold)

    vouched, accused = _named(run, honest, "--honest"), _named(run, bad, "--bad")
    if (both := vouched & accused).any():
        id_ = shortened(run.ids[both.argmax()], 40)
        raise FedSafeError(f"The client '{id_}' is given as both --honest and --bad. Choose one.")
    # No threshold changes what happens to a client that is blocked or trusted.
    by_operator = verdicts["weight"] > weight
    if "operator" in run.scores:
        by_operator |= run.scores["operator"][:, 0] == 0
    overruled = (np.bincount(client[by_operator], minlength=size) > 0) & ~vouched & ~accused
    # Suspicion has a memory, so a drill also colours its client's later replies.
    first_drill = np.full(size, len(run.rounds))
    np.minimum.at(first_drill, client[drilled], round[drilled])
    return Evidence(
        run=run,
        defense=defense,
        suspicion=value.clip(0, MAX_SUSPICION),
        ordinary=scored & (round < first_drill[client]) & ~(accused | overruled)[client],
        drilled=scored & drilled,
        bad=scored & ~drilled & accused[client],
        vouched=vouched | all_honest,
        rounds=rounds,
        logged_threshold=float(threshold[scored][-1]),
        overruled=int(overruled.sum()),
    )


def calibratable(run: RunLog) -> list[str]:
    """The defenses that logged suspicion scores in this run."""
    return [name for name in DEFENSES if _rounds_with_signals(run, name).any()]


def _rounds_with_signals(run: RunLog, defense: str) -> Mask:
    """Scores without signals are on another scale: an earlier release's, or the paper's rule's."""
    rounds = np.zeros(len(run.rounds), bool)
    if columns := [x for (owner, _), x in run.signals.items() if owner == defense]:
        measured = np.isfinite(run.scores[defense]).all(1)
        for column in columns:
            rounds[run.verdicts["round"][measured & np.isfinite(column)]] = True
    return rounds


def _choose(run: RunLog, wanted: str | None) -> str:
    names = [wanted] if wanted else DEFENSES
    if usable := [name for name in calibratable(run) if name in names]:
        return usable[0]
    again = f"Run it again with `defenses: [{names[0]}]`, `mode: monitor` and a new `output_dir`."
    if not (listed := [name for name in names if name in run.scores]):
        others = [shortened(x, 40) for x in run.scores if x not in ("operator", "limit")][:5]
        found = f"It was scored by {', '.join(others)}." if others else "No defense scored it."
        raise FedSafeError(
            f"This run has no scores from {' or '.join(names)} to calibrate. {found} {again}"
        )
    if all(round.version == 1 for round in run.rounds):
        raise FedSafeError(
            f"Release 0.1.0 wrote this log, and its {listed[0]} scores are on another scale, so "
            f"they say nothing about today's threshold. {again}"
        )
    rule = " Only its hardened rule has a threshold." if listed[0] == "fedrace" else ""
    raise FedSafeError(f"{listed[0]} logged no suspicion scores in this run.{rule} {again}")


def _named(run: RunLog, entries: Iterable[str], option: str) -> Mask:
    """By client. An entry is an id, as logged or as printed, or several with commas between."""
    places = {spell(id_): i for spell in (visible, str) for i, id_ in enumerate(run.ids)}
    named = np.zeros(len(run.ids), bool)
    for entry in entries:
        for name in [entry] if entry in places else map(str.strip, entry.split(",")):
            if name not in places:
                near = get_close_matches(name, list(places), n=1)
                hint = f" Did you mean '{shortened(near[0], 40)}'?" if near else ""
                raise FedSafeError(
                    f"{option} names '{shortened(name, 40)}', which is not a client of this run. "
                    f"Use an id that `fedsafe report` shows.{hint}"
                )
            named[places[name]] = True
    return named
