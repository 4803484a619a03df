"""Making clients' metrics safe to average. A toolkit may raise for all replies if one is odd."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from statistics import median_low
from typing import Any

from fedsafe_plugins.audit.log import logger

# Sums and products of numbers up to this stay finite.
MAX_METRIC = 1e30


def is_number(value: Any) -> bool:
    """Whether something is a number that leaves a mean finite."""
    return isinstance(value, int | float) and abs(value) <= MAX_METRIC


def is_count(value: Any) -> bool:
    """Whether something can be the weight of a reply."""
    return is_number(value) and value > 0


def sanitize_metrics(reports: Sequence[Mapping[str, Any]], same_keys: bool) -> list[dict[str, Any]]:
    """Give each report the metrics that at least half of them have, finite and of one form.

    A missing or unusable value becomes the others' median, so an odd metric costs nobody their
    update. Rarer metrics are dropped if they are unusable, or if the toolkit demands `same_keys`.
    """
    votes = Counter((key, _form(value)) for report in reports for key, value in report.items())
    usual: dict[str, Hashable] = {}
    # In a tie a plain number wins.
    for key, form in sorted(votes, key=lambda item: (-votes[item], item[1] != "number")):
        if form and 2 * votes[key, form] >= len(reports):
            usual.setdefault(key, form)

    def fits(key: str, value: Any) -> bool:
        return _form(value) == usual[key] if key in usual else bool(_form(value)) and not same_keys

    sane = [{key: x for key, x in report.items() if fits(key, x)} for report in reports]
    for key in usual:
        typical = median_low(report[key] for report in sane if key in report)
        for report in sane:
            report.setdefault(key, typical)
    if odd := sum(new != dict(old) for new, old in zip(sane, reports, strict=True)):
        logger.warning("fedsafe: corrected the metrics of %d of %d replies", odd, len(reports))
    return sane


def _form(value: object) -> Hashable:
    """What a value can be averaged with; None if with nothing."""
    if isinstance(value, list):
        return ("list", len(value)) if all(map(is_number, value)) else None
    if isinstance(value, int | float):
        return "number" if is_number(value) else None
    return type(value).__name__
