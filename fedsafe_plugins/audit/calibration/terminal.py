"""A calibration as plain text, whose length doesn't grow with the number of clients."""

import textwrap
from collections.abc import Iterator

from fedsafe_plugins.audit.calibration.advice import Calibration, Effect
from fedsafe_plugins.audit.calibration.wording import MAX_ID
from fedsafe_plugins.audit.report.wording import counted
from fedsafe_plugins.audit.text import shortened

WIDTH = 100
MAX_IN_ROW = 3
MAX_LISTED = 10
HEADINGS = {"honest": "Honest", "look_into": "To look into", "bad": "Bad", "drilled": "Drilled"}


def describe(result: Calibration) -> str:
    """Free of control characters, but not of brackets: never print it as rich markup."""
    parts = [_table(result), _to_look_into(result), _advice(result), _remarks(result)]
    return "\n\n".join(filter(None, map("\n".join, parts)))


def _table(result: Calibration) -> Iterator[str]:
    replies = counted(sum(result.replies.values()), "reply", "replies")
    yield f"{result.defense} scored {replies} in {counted(result.rounds, 'round')}."
    yield "The table shows how many replies each threshold would flag. * marks the recommended one."
    yield ""
    kinds = [kind for kind in HEADINGS if result.replies[kind]]
    rows = [["Threshold", *(HEADINGS[kind] for kind in kinds), "Who (rounds flagged)"]]
    for effect in result.thresholds:
        mark = "* " if effect["threshold"] == result.recommended else ""
        counts = [f"{effect['flagged'][kind]:,} of {result.replies[kind]:,}" for kind in kinds]
        rows.append([f"{mark}{effect['threshold']}", *counts, _who(effect)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, who in rows:
        yield "  ".join([*map(str.rjust, cells, widths), who])


def _who(effect: Effect) -> str:
    clients = effect["clients"]
    named = ", ".join(
        f"{shortened(x['id'], 24)} ({x['flagged']:,} of {x['rounds']:,})"
        for x in clients[:MAX_IN_ROW]
    )
    rest = len(clients) - MAX_IN_ROW
    return f"{named} and {rest:,} more" if rest > 0 else named or "-"


def _to_look_into(result: Calibration) -> Iterator[str]:
    if not (clients := result.look_into):
        return
    yield f"Look into {counted(len(clients), 'client')} whose suspicion is far above the others':"
    for client in clients[:MAX_LISTED]:
        yield (
            f"  {shortened(client['id'], MAX_ID)}: flagged in {client['flagged']:,} of "
            f"{counted(client['rounds'], 'round')} at {result.recommended}. Its highest suspicion "
            f"was {client['highest']:.2f}, in round {client['round']}."
        )
        yield f"    {shortened('; '.join(client['reasons']) or 'The log gives no reason.')}"
    if len(clients) > MAX_LISTED:
        yield f"  and {len(clients) - MAX_LISTED:,} more, which --json lists"
    yield _wrapped(
        "Such a client may be an attacker, so the recommendation doesn't take it as honest. When "
        "you know, run this again with --honest ID or --bad ID. If every one is honest "
        f"(--all-honest), the recommended threshold is {result.recommended_if_honest}."
    )


def _advice(result: Calibration) -> Iterator[str]:
    yield f"Recommended threshold: {result.recommended}"
    yield _wrapped(result.why)
    yield "Put this in the config, and keep any other defenses and options that you list there:"
    yield ""
    yield f"  {result.config}"


def _remarks(result: Calibration) -> Iterator[str]:
    yield from (_wrapped(f"Warning: {text}", "  ") for text in result.warnings)
    yield from (_wrapped(f"Note: {text}", "  ") for text in result.notes)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_on_hyphens=False)
