"""The arithmetic of a recommendation: who stands out, and what threshold suits the others."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsafe_plugins.audit.calibration.evidence import Evidence, Mask

DEFAULT_THRESHOLD = 1.0
# The aim: at most one in this many honest replies is flagged, and of one honest client's rounds.
REPLIES_PER_FLAG, ROUNDS_PER_FLAG = 100, 20
FAR_ABOVE = 1.5


class Ranked:
    """Some replies' suspicions, each client's from the highest down."""

    def __init__(self, evidence: Evidence, chosen: Mask) -> None:
        rows = np.flatnonzero(chosen)
        self._rows = rows[np.lexsort((-evidence.suspicion[rows], evidence.client[rows]))]
        self.values = evidence.suspicion[self._rows]
        self.clients, self._starts, self.counts = np.unique(
            evidence.client[self._rows], return_index=True, return_counts=True
        )

    def after(self, skipped: NDArray[Any] | int) -> NDArray[np.float64]:
        """By client, its highest suspicion once this many are skipped. 0 if none is left."""
        places = self._starts + np.minimum(skipped, self.counts - 1)
        return np.where(skipped < self.counts, self.values[places], 0.0)

    def highest_rows(self) -> NDArray[Any]:
        """By client, the verdict with its highest suspicion."""
        return self._rows[self._starts]


def standing_out(evidence: Evidence) -> Mask:
    """By client: the default flags it, it is far above a typical client, and nobody vouches for it.

    Clients are compared by their median, their 95th percentile and their maximum, so that an
    attack shows whether it is steady or rare.
    """
    ranked = Ranked(evidence, evidence.ordinary)
    found = np.zeros(len(evidence.run.ids), bool)
    for skipped in (ranked.counts // 2, ranked.counts // ROUNDS_PER_FLAG, 0):
        if len(levels := ranked.after(skipped)):
            # The lower median is an honest client's for as long as half of them are honest.
            typical = np.quantile(levels, 0.5, method="lower")
            found[ranked.clients] |= (levels >= DEFAULT_THRESHOLD) & (levels > FAR_ABOVE * typical)
    return found & ~evidence.vouched


def lowest_threshold(evidence: Evidence, honest: Mask) -> tuple[float, int | None]:
    """The lowest tenth, from the default up, that meets the aim for these replies.

    Also the client whose own rounds require it, if one does.
    """
    ranked = Ranked(evidence, honest)
    if not (total := len(ranked.values)):
        return DEFAULT_THRESHOLD, None
    overall = np.sort(ranked.values)[-1 - total // REPLIES_PER_FLAG]
    # One flag tells nothing about the rate of a client that was seldom sampled.
    own = ranked.after(np.maximum(ranked.counts // ROUNDS_PER_FLAG, 1))
    threshold = _above(max(overall, own.max()))
    decides = threshold > DEFAULT_THRESHOLD and _above(own.max()) == threshold
    return threshold, int(ranked.clients[own.argmax()]) if decides else None


def _above(suspicion: float) -> float:
    tenths = math.floor(suspicion * 10)
    while tenths / 10 <= suspicion:
        tenths += 1
    return max(tenths / 10, DEFAULT_THRESHOLD)
