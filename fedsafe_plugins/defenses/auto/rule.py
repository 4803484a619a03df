"""One round: from signals to suspicion, and from suspicion to a response."""

from typing import Any

from fedsafe_hooks import ConfigError, Score, Scores
from fedsafe_plugins.defenses.auto.features import measure_features
from fedsafe_plugins.defenses.auto.measurements import Measurements
from fedsafe_plugins.defenses.auto.signals import Signal, find_signals
from fedsafe_plugins.defenses.auto.watching import oddities

EARLIER = "earlier_rounds"
# A plain attack costs its client the next round too. A close call, and so a false alarm, doesn't.
CARRY, MOST_CARRIED = 0.5, 1.5
# From this share of the threshold on, a reply is watched.
WATCH_FROM = 0.7
# Release 0.1.0 saved a client's suspicion on a scale where this flagged.
RELEASED_THRESHOLD = 2.5


def judge(round: Measurements, number: int, threshold: float) -> Scores:
    """suspicion = the highest signal, and a reply is flagged if that reaches `threshold`.

    The threshold changes no score, so a log tells what any other threshold would have done.
    """
    round.features = measure_features(round)
    signals = _measure_signals(round)
    # An idle client can do no harm, and its change may be no more than rounding.
    measured = {
        name: signal.scores.cpu().clamp(min=0).masked_fill(round.idle, 0).tolist()
        for name, signal in signals.items()
    }
    scores = {}
    for i, (id_, record, oddity) in enumerate(
        zip(round.changes.ids, round.records, oddities(round), strict=True)
    ):
        own = {name: values[i] for name, values in measured.items() if values[i] >= 0}
        own[EARLIER] = min(CARRY * _last_suspicion(record), MOST_CARRIED)
        strongest = max(own, key=own.__getitem__)
        suspicion = record["last_suspicion"] = own[strongest]
        reason = ""
        if suspicion >= WATCH_FROM * threshold:
            if strongest == EARLIER:
                reason = f"still under suspicion after {record.get('cause', 'earlier rounds')}"
            else:
                reason = signals[strongest].describe(i)
                record["cause"] = f"round {number}, when {reason}"
        if suspicion >= threshold:
            scores[id_] = Score(0, reason, suspicion, threshold, signals=own)
        else:
            reason = f"{reason}, but not clearly enough to exclude it" if reason else oddity
            scores[id_] = Score(1, reason, suspicion, threshold, bool(reason), own)
    return scores


def _measure_signals(round: Measurements) -> dict[str, Signal]:
    signals = {name: x for name, module in find_signals().items() if (x := module.measure(round))}
    for name, signal in signals.items():
        if signal.scores.shape != (len(round.changes),):
            raise ConfigError(f"the signal {name!r} must return one score for each client.")
    return signals


def _last_suspicion(record: dict[str, Any]) -> float:
    return record.get("last_suspicion", record.get("suspicion", 0.0) / RELEASED_THRESHOLD)
