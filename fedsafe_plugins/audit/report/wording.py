"""The sentences that the page and the terminal share."""

from fedsafe_plugins.audit.report.summary import BlindSpot, ClientTotals, Skip, Summary

WATCHED = "A watched client is unusual. It keeps its weight, and is not blamed for anything."


def counted(number: int, one: str, many: str = "") -> str:
    """As in "1 round" and "2,000 rounds"."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def duration(seconds: float) -> str:
    """A time in the unit that suits it."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:,.1f} min"


def updates(totals: ClientTotals | dict[str, int]) -> int:
    """How many replies held an update, and so could have been flagged."""
    return totals["judged"] + totals["rejected"]


def mode_notice(summary: Summary) -> str | None:
    """What monitor mode means for the figures, if any round ran in it."""
    if not summary.monitored_rounds:
        return None
    if summary.monitored_rounds == summary.rounds:
        return "Monitor mode: nothing was excluded or skipped. Flags say what would have happened."
    return (
        f"Monitor mode in {summary.monitored_rounds:,} of {summary.rounds:,} rounds: in those, "
        "nothing was excluded or skipped, and flags say what would have happened."
    )


def replaced_notice(summary: Summary) -> str | None:
    """Why the report has fewer rounds than the log has lines, if it does."""
    if not summary.replaced_rounds:
        return None
    return (
        "The run went back to an earlier round. This report leaves out the "
        f"{counted(summary.replaced_rounds, 'round')} that it abandoned."
    )


def blind_rounds(spot: BlindSpot, summary: Summary) -> str:
    """The words that come before a blind spot, if it didn't last for the whole run."""
    first, last = spot["first_round"], spot["last_round"]
    if (first, last) == (summary.first_round, summary.last_round):
        return ""
    return f"In round {first}: " if first == last else f"In rounds {first} to {last}: "


def drill_notice(drill: dict[str, int]) -> str:
    """The result of a drill."""
    return (
        f"Simulated attacks replaced {counted(drill['drilled'], 'reply', 'replies')}, and the "
        f"defense caught {drill['caught']:,}. It flagged {drill['others_flagged']:,} of the "
        f"{counted(drill['others'], 'other reply', 'other replies')}."
    )


def drilled_clients(summary: Summary) -> list[ClientTotals]:
    """The clients of a drill, the least often caught first."""
    drilled = [client for client in summary.clients if client["drilled"]]
    return sorted(drilled, key=lambda client: client["caught"] / client["drilled"])


def drill_result(client: ClientTotals) -> str:
    """Whether one drilled client was caught."""
    rounds = f"{client['caught']:,} of {counted(client['drilled'], 'round')}"
    return f"caught in {rounds}" if client["caught"] else f"NOT CAUGHT ({rounds})"


def skip_verb(skip: Skip) -> str:
    """A monitored round is never really skipped."""
    return "skipped" if skip["mode"] == "enforce" else "would have skipped"


def skip_counts(summary: Summary) -> tuple[int, int]:
    """How many rounds were skipped, and how many only would have been."""
    real = sum(skip["mode"] == "enforce" for skip in summary.skipped)
    return real, len(summary.skipped) - real
