"""Collecting what screening and each defense said of each client into verdicts."""

import copy
import math
import reprlib
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

from fedsafe_hooks import FLAG_BELOW, NoUpdate, PluginError, Score, Scores, Verdict
from fedsafe_plugins.engine.identities import MAX_ID_LENGTH
from fedsafe_plugins.engine.results import checked_scores

_FULL_TRUST = Score(1)


class VerdictBuilder:
    """What has been said of each client in one round."""

    def __init__(
        self, judged: Iterable[str], dropped: Iterable[NoUpdate], trusted: Container[str]
    ) -> None:
        self._trusted = trusted
        self._dropped = list(dropped)
        self._scores: dict[str, dict[str, Score]] = {id_: {} for id_ in judged}
        self._reasons: dict[str, list[str]] = {id_: [] for id_ in self._scores}

    def copy(self) -> "VerdictBuilder":
        """The same findings, to add to without changing these."""
        other = copy.copy(self)
        other._scores = {id_: dict(scores) for id_, scores in self._scores.items()}
        other._reasons = {id_: list(reasons) for id_, reasons in self._reasons.items()}
        return other

    def note(self, client_id: str, reason: str) -> None:
        """Add a remark that blames nobody."""
        self._reasons[client_id].append(reason)

    def add(self, name: str, scores: object) -> None:
        """Check one plugin's scores and count them in."""
        for id_, score in checked_scores(name, scores).items():
            if id_ not in self._scores:
                raise PluginError(f"{name} scored {reprlib.repr(id_)}, which is not in this round.")
            if score.reason or score.weight < FLAG_BELOW:
                self.note(id_, f"{name}: {score.reason or f'weight {score.weight:.2f}'}")
            elif score.watched:
                self.note(id_, f"{name}: its update is unusual")
            self._scores[id_][name] = _combined(self._scores[id_].get(name, _FULL_TRUST), score)

    def add_review(self, name: str, scores: Scores, survivors: Iterable[str]) -> bool:
        """Count in a review, which may not be the round's first. True if it blames a survivor."""
        before = [id_ for id_ in survivors if self.weight(id_) > 0]
        self.add(name, {id_: x for id_, x in scores.items() if self._is_news(name, id_, x)})
        return any(self.weight(id_) == 0 for id_ in before)

    def _is_news(self, name: str, client_id: str, score: Score) -> bool:
        earlier = self._scores.get(client_id, {}).get(name)
        return earlier is None or not score.weight or (score.watched and not earlier.watched)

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
            watched = weight >= FLAG_BELOW and any(score.watched for score in scores.values())
            verdicts[id_] = Verdict(
                "watched" if watched else "judged", weight, tuple(reasons), scores
            )
        for reply in self._dropped:
            blamed = reply.status == "rejected"
            reason = f"{'screening' if blamed else reply.status}: {reply.reason}"
            verdicts[reply.client_id] = Verdict(reply.status, 0.0 if blamed else 1.0, (reason,))
        for id_, connection in ((id_, x) for id_, x in connections.items() if id_ in verdicts):
            if id_ in drilled:
                verdicts[id_] = replace(verdicts[id_], drilled=True)
            if connection != id_ and len(connection) <= MAX_ID_LENGTH:
                verdicts[id_] = replace(verdicts[id_], connection=connection)
        return dict(sorted(verdicts.items()))


def _combined(earlier: Score, later: Score) -> Score:
    """One plugin may score a client in several hooks. A later one doesn't erase the evidence."""
    measured = earlier if later.value is None and earlier.value is not None else later
    return Score(
        float(later.weight) * earlier.weight,
        later.reason or earlier.reason,
        measured.value,
        measured.threshold,
        earlier.watched or later.watched,
        {**earlier.signals, **later.signals},
    )
