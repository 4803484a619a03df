"""A run's data as the page holds it. `assets/data.js` is the other half of this format.

Each part is deflated and in base64, so no client's text is ever HTML, and the browser decodes a
part only when it is needed. Clients are in the summary's order, the most distrusted first.
"""

import base64
import json
import zlib
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsafe_plugins.audit.report.reader import IDLE, JUDGED, LOST, REJECTED, Run
from fedsafe_plugins.audit.report.summary import ClientTotals, Summary, answered
from fedsafe_plugins.audit.text import visible

MAP_CLIENTS = 1000
MAP_COLUMNS = 1000
BLOCK_VERDICTS = 5000
# A map cell is one byte, and lower is worse. Trust of 0 to 100 percent lies from `trust` up.
CELLS = {"rejected": 0, "trust": 1, "lost": 102, "idle": 103, "absent": 255}

_TOTALS = [key for key in ClientTotals.__annotations__ if not key.startswith("last_flagged")]
# Five digits are more than the page shows. Cutting off never moves a value across a threshold.
_KEPT_BITS = np.uint64(2**64 - 2**36)


def pack(run: Run, summary: Summary) -> dict[str, str]:
    """The parts by name."""
    clients: list[Any] = summary.clients
    place = {client["id"]: i for i, client in enumerate(clients)}
    ranks = np.array([place[id_] for id_ in run.ids], int)[run.verdicts["client"]]
    order = np.argsort(ranks, kind="stable")
    starts = np.concatenate([[0], np.bincount(ranks).cumsum()])
    block_starts = np.unique(starts[:-1] // BLOCK_VERDICTS, return_index=True)[1].tolist()
    cells, step = _map(run, ranks)
    index = {
        "clients": {
            **{key: [client[key] for client in clients] for key in _TOTALS},
            "id": [visible(client["id"]) for client in clients],
        },
        "rounds": _rounds(run),
        "defenses": [visible(name) for name in run.scores],
        "map": {"rows": cells.shape[0], "columns": cells.shape[1], "step": step, "codes": CELLS},
        "blockStarts": block_starts,
    }
    parts = {"index": json.dumps(index).encode(), "map": cells.tobytes()}
    for block, (start, end) in enumerate(pairwise(starts[[*block_starts, -1]])):
        parts[f"numbers-{block}"], parts[f"notes-{block}"] = _block(run, order[start:end])
    return {name: base64.b64encode(zlib.compress(data)).decode() for name, data in parts.items()}


def _rounds(run: Run) -> dict[str, object]:
    def count(chosen: NDArray[np.bool_]) -> list[int]:
        return np.bincount(run.verdicts["round"][chosen], minlength=len(run.rounds)).tolist()

    return {
        "number": [round.number for round in run.rounds],
        "seconds": [round.seconds for round in run.rounds],
        "monitored": [round.mode == "monitor" for round in run.rounds],
        "skipped": [round.skip_reason is not None for round in run.rounds],
        "flagged": count(run.verdicts["flagged"]),
        "updates": count(answered(run)),
    }


def _map(run: Run, ranks: NDArray[Any]) -> tuple[NDArray[np.uint8], int]:
    """The cells, and the rounds in a column, which shows the worst of them."""
    offsets = np.array([round.number for round in run.rounds]) - run.rounds[0].number
    step = int(offsets[-1]) // MAP_COLUMNS + 1
    shown = ranks < MAP_CLIENTS
    verdicts = run.verdicts[shown]
    # Rounding must not lift a flagged client to one half.
    percent = np.minimum(np.rint(verdicts["weight"] * 100), np.where(verdicts["flagged"], 49, 100))
    codes = np.select(
        [verdicts["status"] == status for status in (JUDGED, REJECTED, LOST, IDLE)],
        [CELLS["trust"] + percent, CELLS["rejected"], CELLS["lost"], CELLS["idle"]],
    ).astype(np.uint8)
    shape = min(len(run.ids), MAP_CLIENTS), int(offsets[-1]) // step + 1
    cells = np.full(shape, CELLS["absent"], np.uint8)
    np.minimum.at(cells, (ranks[shown], offsets[verdicts["round"]] // step), codes)
    return cells, step


def _block(run: Run, rows: NDArray[Any]) -> tuple[bytes, bytes]:
    """All verdicts of some clients: columns of numbers, and the text that they point to."""
    verdicts = run.verdicts[rows]
    used, note = np.unique(verdicts["note"], return_inverse=True)
    exact = [note, *(verdicts[name] for name in ("round", "status", "flagged", "drilled"))]
    measured = np.vstack(
        [verdicts["weight"], verdicts["share"], *(score[rows].T for score in run.scores.values())]
    )
    numbers = np.vstack([*exact, (measured.view(np.uint64) & _KEPT_BITS).view(np.float64)])
    notes = [
        [None if connection is None else visible(connection), [visible(text) for text in reasons]]
        for connection, reasons in (run.notes[i] for i in used)
    ]
    # Like bytes of each number go together, which deflates far better.
    planes = numbers.astype("<f8").ravel().view(np.uint8).reshape(-1, 8).T
    return planes.tobytes(), json.dumps(notes).encode()
