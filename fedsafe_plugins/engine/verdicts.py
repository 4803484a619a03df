"""Collecting what screening and each defense said of each client into verdicts."""

import math
import reprlib
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from numbers import Real

from fedsafe_hooks import FLAG_BELOW, NoUpdate, PluginError, Score, Verdict
from fedsafe_plugins.engine.identities import MAX_ID_LENGTH

_FULL_TRUST = Score(1)


class Tally:
    """The findings of one round, by client id."""

    def __init__(
        self, judged: Iterable[str], dropped: Iterable[NoUpdate], trusted: Container[str]
    ) -> None:
        self._trusted = trusted
        self._dropped = list(dropped)
        self._scores: dict[str, dict[str, Score]] = {id_: {} for id_ in judged}
        self._reasons: dict[str, list[str]] = {id_: [] for id_ in self._scores}

    def note(self, client_id: str, reason: str) -> None:
        """Add a remark that blames nobody."""
        self._reasons[client_id].append(reason)

    def add(self, name: str, scores: object) -> None:
        """Check one plugin's scores and count them in."""
        if not isinstance(scores, Mapping):
            raise PluginError(
                f"{name} returned a {type(scores).__name__}, not scores by client id."
            )
        for id_, score in scores.items():
            if id_ not in self._scores:
                raise PluginError(f"{name} scored {reprlib.repr(id_)}, which is not in this round.")
            if not _is_valid(score):
                raise PluginError(
                    f"{name} gave client {id_!r} {score!r}. It must be a Score of plain numbers, "
                    "none of them NaN, with a weight in [0, 1]."
                )
            if score.reason or score.weight < FLAG_BELOW:
                self.note(id_, f"{name}: {score.reason or f'weight {score.weight:.2f}'}")
            earlier = self._scores[id_].get(name, _FULL_TRUST)
            self._scores[id_][name] = Score(
                float(score.weight) * earlier.weight, score.reason, score.value, score.threshold
            )

    def weight(self, client_id: str) -> float:
        """The product of the weights so far, unless the operator overrules them."""
        return 1.0 if client_id in self._trusted else self._product(client_id)

    def _product(self, client_id: str) -> float:
        return math.prod([score.weight for score in self._scores[client_id].values()], start=1.0)

    def verdicts(
        self, connections: Mapping[str, str], drilled: Container[str]
    ) -> dict[str, Verdict]:
        """One verdict for every reply, in order of id."""
        verdicts = {}
        for id_, scores in self._scores.items():
            weight, reasons = self.weight(id_), self._reasons[id_]
            if id_ in self._trusted and self._product(id_) < 1:
                reasons = [*reasons, "operator: trusted, which overrules the defenses"]
            verdicts[id_] = Verdict("judged", weight, tuple(reasons), scores)
        for reply in self._dropped:
            blamed = reply.status == "rejected"
            reason = f"{'screening' if blamed else reply.status}: {reply.reason}"
            verdicts[reply.client_id] = Verdict(reply.status, 0.0 if blamed else 1.0, (reason,))
        for id_, connection in connections.items():
            if id_ in drilled:
                verdicts[id_] = replace(verdicts[id_], drilled=True)
            if connection != id_ and len(connection) <= MAX_ID_LENGTH:
                verdicts[id_] = replace(verdicts[id_], connection=connection)
        return dict(sorted(verdicts.items()))


def _is_valid(score: object) -> bool:
    if not isinstance(score, Score):
        return False
    numbers = [score.weight, *(x for x in (score.value, score.threshold) if x is not None)]
    return (
        all(isinstance(x, (float, int, Real)) and not math.isnan(x) for x in numbers)
        and 0 <= score.weight <= 1
    )
