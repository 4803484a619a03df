"""The totals of a run. These fields are the keys of `fedsafe report --json`."""

from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

from fedsafe_plugins.audit.format import STATUSES
from fedsafe_plugins.audit.report.reader import RunLog


class ClientTotals(TypedDict):
    """One client. Counts are of rounds; trust is over its judged and rejected replies."""

    id: str
    first_round: int
    last_round: int
    judged: int
    rejected: int
    lost: int
    idle: int
    flagged: int
    excluded: int
    drilled: int
    caught: int
    mean_trust: float | None
    last_flagged_round: int | None
    last_flagged_reasons: list[str]
    watched: int
    last_watched_round: int | None
    last_watched_reasons: list[str]


class Skip(TypedDict):
    """A round that was skipped, or in monitor mode would have been."""

    round: int
    mode: str
    reason: str


class Note(TypedDict):
    """Something about a round as a whole, such as a defense that it went without."""

    round: int
    note: str


class BlindSpot(TypedDict):
    """Something that the defenses couldn't see. A resume may open or close such a gap."""

    text: str
    first_round: int
    last_round: int


@dataclass(frozen=True)
class Summary:
    """A run in numbers, with the most distrusted client first."""

    rounds: int
    first_round: int
    last_round: int
    last_time: str
    monitored_rounds: int
    replaced_rounds: int
    defenses: list[str]
    replies: dict[str, int]
    flagged_clients: int
    watched_clients: int
    blind_spots: list[BlindSpot]
    skipped: list[Skip]
    notes: list[Note]
    seconds: dict[str, float]
    drill: dict[str, int] | None
    clients: list[ClientTotals]


def summarise(run: RunLog) -> Summary:
    """Add up a run."""
    kinds = _kinds(run)
    replies = {kind: int(chosen.sum()) for kind, chosen in kinds.items()}
    clients = sorted(_clients(run, kinds), key=_distrust)
    others = answered(run) & ~kinds["drilled"]
    drill = {
        "drilled": replies.pop("drilled"),
        "caught": replies.pop("caught"),
        "others": int(others.sum()),
        "others_flagged": int((others & kinds["flagged"]).sum()),
    }
    seconds = [round.seconds for round in run.rounds]
    return Summary(
        rounds=len(run.rounds),
        first_round=run.rounds[0].number,
        last_round=run.rounds[-1].number,
        last_time=run.rounds[-1].time,
        monitored_rounds=sum(round.mode == "monitor" for round in run.rounds),
        replaced_rounds=run.replaced_rounds,
        defenses=list(run.scores),
        replies=replies,
        flagged_clients=sum(client["flagged"] > 0 for client in clients),
        watched_clients=sum(map(only_watched, clients)),
        blind_spots=_blind_spots(run),
        skipped=[
            {"round": round.number, "mode": round.mode, "reason": round.skip_reason}
            for round in run.rounds
            if round.skip_reason is not None
        ],
        notes=[{"round": x.number, "note": note} for x in run.rounds for note in x.notes],
        seconds={"total": sum(seconds), "median": median(seconds), "max": max(seconds)},
        drill=drill if drill["drilled"] else None,
        clients=clients,
    )


def answered(run: RunLog) -> NDArray[np.bool_]:
    """Which verdicts are on an update. Lost and idle clients are neither trusted nor blamed."""
    return np.isin(STATUSES, ("judged", "watched", "rejected"))[run.verdicts["status"]]


def watched(run: RunLog) -> NDArray[np.bool_]:
    """Which verdicts are on an unusual update that nobody is blamed for."""
    return np.equal(run.verdicts["status"], STATUSES.index("watched"))


def only_watched(client: ClientTotals) -> bool:
    """Whether a client was watched at some time, and never flagged."""
    return client["watched"] > 0 and not client["flagged"]


def _blind_spots(run: RunLog) -> list[BlindSpot]:
    spots: dict[str, BlindSpot] = {}
    for number, text in ((x.number, text) for x in run.rounds for text in x.blind_spots):
        first = spots[text]["first_round"] if text in spots else number
        spots[text] = {"text": text, "first_round": first, "last_round": number}
    return list(spots.values())


def _kinds(run: RunLog) -> dict[str, NDArray[np.bool_]]:
    verdicts = run.verdicts
    applied = np.array([r.mode == "enforce" and r.skip_reason is None for r in run.rounds])
    return {
        **{status: verdicts["status"] == code for code, status in enumerate(STATUSES)},
        # Like a flagged reply, a watched one also counts as judged.
        "judged": np.isin(STATUSES, ("judged", "watched"))[verdicts["status"]],
        "flagged": verdicts["flagged"],
        "excluded": answered(run) & applied[verdicts["round"]] & (verdicts["share"] == 0),
        "drilled": verdicts["drilled"],
        "caught": verdicts["drilled"] & verdicts["flagged"],
    }


def _clients(run: RunLog, kinds: dict[str, NDArray[np.bool_]]) -> list[Any]:
    verdicts, size = run.verdicts, len(run.ids)
    client = verdicts["client"]
    numbers = np.array([round.number for round in run.rounds])[verdicts["round"]]
    rows = np.arange(len(verdicts))
    first, last = np.full(size, len(rows)), np.full(size, -1)
    np.minimum.at(first, client, rows)
    np.maximum.at(last, client, rows)
    counts = {kind: np.bincount(client[chosen], minlength=size) for kind, chosen in kinds.items()}
    trust = np.bincount(client, verdicts["weight"] * answered(run), size).tolist()
    updates = (counts["judged"] + counts["rejected"]).tolist()
    columns = {
        "id": run.ids,
        "first_round": numbers[first].tolist(),
        "last_round": numbers[last].tolist(),
        **{kind: column.tolist() for kind, column in counts.items()},
        "mean_trust": [total / n if n else None for total, n in zip(trust, updates, strict=True)],
    }
    for kind in ("flagged", "watched"):
        latest = np.full(size, -1)
        np.maximum.at(latest, client[kinds[kind]], rows[kinds[kind]])
        columns[f"last_{kind}_round"] = [int(numbers[row]) if row >= 0 else None for row in latest]
        columns[f"last_{kind}_reasons"] = [
            list(run.notes[verdicts["note"][row]][1]) if row >= 0 else [] for row in latest
        ]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _distrust(client: ClientTotals) -> tuple[object, ...]:
    trust, id_ = client["mean_trust"], client["id"]
    # Length first puts client 2 before client 10.
    return -client["flagged"], trust is None, trust, -client["watched"], len(id_), id_
