"""A run's data as the page holds it, for `assets/data.js` to read.

Each part is deflated JSON in base64, so no client's text is ever HTML, and the browser decodes a
part only when it is needed. Clients are in the summary's order, the most distrusted first.
"""

import base64
import zlib
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from fedsafe_plugins.audit.format import STATUSES
from fedsafe_plugins.audit.report.reader import RunLog
from fedsafe_plugins.audit.report.summary import ClientTotals, Summary, answered, watched
from fedsafe_plugins.audit.text import visible

MAP_CLIENTS = 1000
MAP_COLUMNS = 1000
BLOCK_VERDICTS = 5000
# A map cell is a number, and lower is worse. Trust in percent is added to `flagged` or `trust`.
CELLS = {
    "rejected": 0,
    "flagged": 1,
    "watched": 51,
    "trust": 2,
    "lost": 103,
    "idle": 104,
    "absent": 255,
}

_TOTALS = [
    key
    for key in ClientTotals.__annotations__
    if not key.startswith(("last_flagged", "last_watched"))
]


def pack(run: RunLog, summary: Summary) -> dict[str, str]:
    """The parts by name."""
    clients: list[Any] = summary.clients
    place = {client["id"]: i for i, client in enumerate(clients)}
    ranks = np.array([place[id_] for id_ in run.ids], int)[run.verdicts["client"]]
    # A block holds all verdicts of some clients.
    counts = np.bincount(ranks)
    blocks = (counts.cumsum() - counts) // BLOCK_VERDICTS
    index = {
        "clients": {
            **{key: [client[key] for client in clients] for key in _TOTALS},
            "id": [visible(client["id"]) for client in clients],
            "block": blocks.tolist(),
        },
        "rounds": _rounds(run),
        "defenses": [visible(name) for name in run.scores],
        "signals": [[list(run.scores).index(name), visible(x)] for name, x in run.signals],
        "statuses": STATUSES,
        "map": _map(run, ranks),
    }
    parts = {"index": _encode(index)}
    order = np.argsort(ranks, kind="stable")
    for block, rows in groupby(order.tolist(), blocks[ranks].item):
        parts[f"verdicts-{block}"] = _encode(_verdicts(run, ranks, np.array(list(rows))))
    return parts


def _encode(value: object) -> str:
    return base64.b64encode(zlib.compress(to_json(value))).decode()


def _rounds(run: RunLog) -> dict[str, object]:
    def count(chosen: NDArray[np.bool_]) -> list[int]:
        return np.bincount(run.verdicts["round"][chosen], minlength=len(run.rounds)).tolist()

    return {
        "number": [round.number for round in run.rounds],
        "seconds": [round.seconds for round in run.rounds],
        "monitored": [round.mode == "monitor" for round in run.rounds],
        "skipped": [round.skip_reason is not None for round in run.rounds],
        "flagged": count(run.verdicts["flagged"]),
        "watched": count(watched(run)),
        "updates": count(answered(run)),
    }


def _map(run: RunLog, ranks: NDArray[Any]) -> dict[str, object]:
    """The cells by row. A column shows the worst of `step` rounds."""
    offsets = np.array([round.number for round in run.rounds]) - run.rounds[0].number
    step = int(offsets[-1]) // MAP_COLUMNS + 1
    shown = ranks < MAP_CLIENTS
    verdicts = run.verdicts[shown]
    # Rounding must not lift a flagged client to one half.
    highest = np.where(verdicts["flagged"], 49, 100)
    rounded = np.rint(verdicts["weight"] * 100)
    percent = np.minimum(rounded, highest)
    by_trust = percent.astype(int) + np.where(percent < 50, CELLS["flagged"], CELLS["trust"])
    by_status = np.array([CELLS.get(status, -1) for status in STATUSES])[verdicts["status"]]
    codes = np.where(by_status < 0, by_trust, by_status)
    shape = min(len(run.ids), MAP_CLIENTS), int(offsets[-1]) // step + 1
    cells = np.full(shape, CELLS["absent"])
    np.minimum.at(cells, (ranks[shown], offsets[verdicts["round"]] // step), codes)
    return {"cells": cells.tolist(), "step": step, "codes": CELLS}


def _verdicts(run: RunLog, ranks: NDArray[Any], rows: NDArray[Any]) -> dict[str, object]:
    """Some verdicts as columns, which deflate far better than rows."""
    verdicts = run.verdicts[rows]
    used, note = np.unique(verdicts["note"], return_inverse=True)
    return {
        **{name: verdicts[name].tolist() for name in ("round", "status", "flagged", "drilled")},
        **{name: _truncated(verdicts[name]) for name in ("weight", "share")},
        "rank": ranks[rows].tolist(),
        "scores": [_truncated(score[rows].T) for score in run.scores.values()],
        "signals": [_with_none(signal[rows]) for signal in run.signals.values()],
        "note": note.tolist(),
        "notes": [
            [None if connection is None else visible(connection), list(map(visible, reasons))]
            for connection, reasons in (run.notes[i] for i in used)
        ],
    }


def _truncated(values: NDArray[np.float64]) -> list[Any]:
    """Five digits, and None for NaN. Rounding could lift a flagged weight to one half."""
    # Nested, these calls take mypy a minute, because each has many overloads.
    with np.errstate(all="ignore"):
        logarithm = np.log10(abs(values))
        exponent = np.floor(logarithm)
        scale = 10 ** (4 - exponent)
        digits = np.trunc(values * scale)
        short = np.where(np.isfinite(scale), digits / scale, values)
    return _with_none(short)


def _with_none(values: NDArray[np.float64]) -> list[Any]:
    return np.where(np.isnan(values), None, values).tolist()  # type: ignore[call-overload]
