"""A run in a few lines of plain text."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fedsafe_plugins.audit.report import wording
from fedsafe_plugins.audit.report.summary import ClientTotals, Skip, Summary, only_watched
from fedsafe_plugins.audit.report.wording import counted, duration, updates
from fedsafe_plugins.audit.text import shortened

MAX_LISTED = 5
MAX_DRILLED = 20
MAX_ID = 40

_Item = TypeVar("_Item")


def describe(summary: Summary) -> str:
    """Free of control characters, but not of brackets: never print it as rich markup."""
    return "\n".join(_lines(summary))


def _lines(summary: Summary) -> Iterator[str]:
    if summary.drill:
        yield "*** THIS WAS A DRILL ***"
        yield wording.drill_notice(summary.drill)
        yield from _some(wording.drilled_clients(summary), _drilled, MAX_DRILLED)
        yield ""
    yield from filter(None, [wording.mode_notice(summary), wording.replaced_notice(summary)])
    if summary.blind_spots:
        yield "Blind spots:"
        for spot in summary.blind_spots:
            yield f"  {wording.blind_rounds(spot, summary)}{shortened(spot['text'], 1000)}"
    replies, seconds = summary.replies, summary.seconds
    yield (
        f"{counted(summary.rounds, 'round')} ({summary.first_round} to {summary.last_round}), "
        f"{counted(len(summary.clients), 'client')}. The defense took "
        f"{duration(seconds['median'])} a round (median), {duration(seconds['total'])} in all."
    )
    blameless = [f"{replies[x]:,} {x}" for x in ("watched", "lost", "idle") if replies[x]]
    yield (
        f"Replies: {replies['flagged']:,} of {updates(replies):,} flagged "
        f"({replies['rejected']:,} by screening), {replies['excluded']:,} excluded."
        + (f" Without blame: {', '.join(blameless)}." if blameless else "")
    )
    flagged = summary.clients[: summary.flagged_clients]
    yield f"{counted(len(flagged), 'client')} flagged{':' if flagged else '.'}"
    yield from _some(flagged, _flagged, MAX_LISTED)
    if watched := sorted(filter(only_watched, summary.clients), key=lambda x: -x["watched"]):
        yield f"{counted(len(watched), 'client')} watched. {wording.WATCHED}"
        yield from _some(watched, _watched, MAX_LISTED)
    real, monitored = wording.skip_counts(summary)
    parts = [f"{counted(real, 'round')} skipped"] if real else []
    parts += [f"{counted(monitored, 'round')} would have been skipped"] if monitored else []
    if parts:
        yield f"{', and '.join(parts)}:"
        yield from _some(summary.skipped, _skipped, MAX_LISTED)
    if summary.notes:
        yield "Notes:"
        yield from _some(
            summary.notes, lambda x: f"round {x['round']}: {shortened(x['note'])}", MAX_LISTED
        )


def _some(items: Sequence[_Item], line: Callable[[_Item], str], limit: int) -> Iterator[str]:
    yield from (f"  {line(item)}" for item in items[:limit])
    if len(items) > limit:
        yield f"  and {len(items) - limit:,} more"


def _drilled(client: ClientTotals) -> str:
    return f"{shortened(client['id'], MAX_ID)}: {wording.drill_result(client)}"


def _flagged(client: ClientTotals) -> str:
    last = client["last_flagged_round"]
    return _client(client, client["flagged"], last, client["last_flagged_reasons"])


def _watched(client: ClientTotals) -> str:
    last = client["last_watched_round"]
    return _client(client, client["watched"], last, client["last_watched_reasons"])


def _client(client: ClientTotals, rounds: int, last: int | None, reasons: list[str]) -> str:
    return (
        f"{shortened(client['id'], MAX_ID)}{' (drilled)' if client['drilled'] else ''}: "
        f"{rounds:,} of {counted(updates(client), 'round')}, last in round "
        f"{last}: {shortened('; '.join(reasons) or 'no reason given')}"
    )


def _skipped(skip: Skip) -> str:
    reason = shortened(skip["reason"])
    return f"round {skip['round']}, {wording.skip_verb(skip)}: {reason}"
