"""Making clients' metrics safe to average. Flower raises for all replies if one is odd."""

import logging
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from statistics import median_low
from typing import Any

# Sums and products of numbers up to this stay finite.
MAX_METRIC = 1e30

logger = logging.getLogger("fedsafe")


def is_count(count: object) -> bool:
    """Whether something can be the weight of a reply."""
    return _form(count) == "number" and count > 0  # type: ignore[operator]


def capped(counts: Sequence[float], ratio: float | None) -> list[float]:
    """Counts as metrics are weighed by them: under the same cap as the updates."""
    if ratio is None or not counts:
        return list(counts)
    cap = ratio * median_low(counts)
    return [min(count, cap) for count in counts]


def mend(reports: Sequence[Mapping[str, Any]], *, same_keys: bool) -> list[dict[str, Any]]:
    """Give each report the metrics that half of them or more have, finite and of one form.

    A missing or unusable value becomes the median of the others, so an odd metric costs nobody
    their update. Rarer metrics are dropped if Flower demands `same_keys`, or if unusable.
    """
    forms = [{key: _form(value) for key, value in report.items()} for report in reports]
    votes = Counter(item for form in forms for item in form.items() if item[1])
    usual: dict[str, Hashable] = {}
    # In a tie a plain number wins.
    for key, form in sorted(votes, key=lambda item: (-votes[item], item[1] != "number")):
        if 2 * votes[key, form] >= len(reports):
            usual.setdefault(key, form)
    mended = [
        {key: report[key] for key in own if own[key] == usual.get(key, same_keys or own[key] or 0)}
        for report, own in zip(reports, forms, strict=True)
    ]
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
        return ("list", len(value)) if all(_form(item) == "number" for item in value) else None
    if isinstance(value, int | float):
        return "number" if abs(value) <= MAX_METRIC else None
    return type(value).__name__
