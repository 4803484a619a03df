"""How well a guard's verdicts match the truth."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from fedsafe_hooks import Outcome

Measures = dict[str, Any]
"""The results of one run, as JSON values."""

# Of fewer replies than this, a single flag would be a fifth or more by itself.
FEWEST_REPLIES = 6

# By whether a reply was poisoned, and whether it was flagged.
_KINDS = {
    (True, True): "caught",
    (True, False): "missed",
    (False, True): "accused",
    (False, False): "cleared",
}


def count_verdicts(outcome: Outcome, poisoned: Mapping[str, bool]) -> Counter[str]:
    """How many of the clients in `poisoned` were caught, missed, accused and cleared."""
    return Counter(_KINDS[truth, outcome.verdicts[id_].flagged] for id_, truth in poisoned.items())


def detection_rates(parts: Iterable[Counter[str]]) -> Measures:
    """TPR, FPR and precision over all replies. A rate of no replies is None."""
    counts = sum(parts, Counter[str]())

    def share(part: str, rest: str) -> float | None:
        return counts[part] / total if (total := counts[part] + counts[rest]) else None

    return {
        "tpr": share("caught", "missed"),
        "fpr": share("accused", "cleared"),
        "precision": share("caught", "accused"),
    }


def worst_false_alarms(clients: Iterable[Counter[str]]) -> float | None:
    """The largest share of flagged replies that any client has that never attacked."""
    return max(
        (
            counts["accused"] / counts.total()
            for counts in clients
            if counts["accused"] + counts["cleared"] == counts.total() >= FEWEST_REPLIES
        ),
        default=None,
    )
