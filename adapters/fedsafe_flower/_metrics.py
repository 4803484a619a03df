"""Making clients' metrics safe to average. Flower raises for all replies if one is odd."""

import logging
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from statistics import median_low
from typing import Any

# Sums and products of numbers up to this stay finite.
MAX_METRIC = 1e30

logger = logging.getLogger("fedsafe")


def is_number(value: Any) -> bool:
    """Whether something is a number that leaves a mean finite."""
    return isinstance(value, int | float) and abs(value) <= MAX_METRIC


def is_count(value: Any) -> bool:
    """Whether something can be the weight of a reply."""
    return is_number(value) and value > 0


def mend(reports: Sequence[Mapping[str, Any]], *, same_keys: bool) -> list[dict[str, Any]]:
    """Give each report the metrics that at least half of them have, finite and of one form.

    A missing or unusable value becomes the others' median, so an odd metric costs nobody their
    update. Rarer metrics are dropped if they are unusable, or if Flower demands `same_keys`.
    """
    votes = Counter((key, _form(value)) for report in reports for key, value in report.items())
    usual: dict[str, Hashable] = {}
    # In a tie a plain number wins.
    for key, form in sorted(votes, key=lambda item: (-votes[item], item[1] != "number")):
        if form and 2 * votes[key, form] >= len(reports):
            usual.setdefault(key, form)

    def fits(key: str, value: Any) -> bool:
        return _form(value) == usual[key] if key in usual else bool(_form(value)) and not same_keys

    mended = [{key: x for key, x in report.items() if fits(key, x)} for report in reports]
    for key in usual:
        typical = median_low(report[key] for report in mended if key in report)
        for report in mended:
            report.setdefault(key, typical)
    if odd := sum(new != dict(old) for new, old in zip(mended, reports, strict=True)):
        logger.warning("fedsafe: mended the metrics of %d of %d replies", odd, len(reports))
    return mended


def _form(value: object) -> Hashable:
    """What a value can be averaged with; None if with nothing."""
    if isinstance(value, list):
        return ("list", len(value)) if all(map(is_number, value)) else None
    if isinstance(value, int | float):
        return "number" if is_number(value) else None
    return type(value).__name__
