"""A run's calibration. These fields are the keys of `fedsafe calibrate --json`."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from typing_extensions import TypedDict

from fedsafe_plugins.audit.calibration import wording
from fedsafe_plugins.audit.calibration.evidence import Evidence, Mask
from fedsafe_plugins.audit.calibration.rule import (
    DEFAULT_THRESHOLD,
    Ranked,
    lowest_threshold,
    standing_out,
)

SHOWN_THRESHOLDS = (0.8, DEFAULT_THRESHOLD, 1.2, 1.5, 2.0, 2.5, 3.0)


class FlaggedClient(TypedDict):
    """A client that some threshold flags, in `flagged` of its `rounds`."""

    id: str
    flagged: int
    rounds: int


class Effect(TypedDict):
    """What one threshold would have flagged. `clients` leaves drilled replies out."""

    threshold: float
    flagged: dict[str, int]
    clients: list[FlaggedClient]


class StandingOut(TypedDict):
    """A client to look into. The round and the reasons are those of its highest suspicion."""

    id: str
    flagged: int
    rounds: int
    highest: float
    round: int
    reasons: list[str]


@dataclass(frozen=True)
class Calibration:
    """The recommended threshold, and what it rests on."""

    defense: str
    rounds: int
    replies: dict[str, int]
    logged_threshold: float
    recommended: float
    config: str
    why: str
    look_into: list[StandingOut]
    recommended_if_honest: float
    thresholds: list[Effect]
    warnings: list[str]
    notes: list[str]


def calibrate(evidence: Evidence, also_shown: Iterable[float] = ()) -> Calibration:
    """Recommend a threshold that suits the honest clients, without those who stand out."""
    apart = evidence.ordinary & standing_out(evidence)[evidence.client]
    honest = evidence.ordinary & ~apart
    kinds = {"honest": honest, "look_into": apart, "bad": evidence.bad, "drilled": evidence.drilled}
    recommended, decider = lowest_threshold(evidence, honest)
    shown = {*SHOWN_THRESHOLDS, recommended, evidence.logged_threshold, *also_shown}
    return Calibration(
        defense=evidence.defense,
        rounds=int(evidence.rounds.sum()),
        replies={kind: int(chosen.sum()) for kind, chosen in kinds.items()},
        logged_threshold=evidence.logged_threshold,
        recommended=recommended,
        config=f"defenses: [{{name: {evidence.defense}, threshold: {recommended}}}]",
        why=wording.why(evidence, honest, recommended, decider),
        look_into=_to_look_into(evidence, apart, recommended),
        recommended_if_honest=lowest_threshold(evidence, evidence.ordinary)[0],
        thresholds=[_effect(evidence, kinds, threshold) for threshold in sorted(shown)],
        warnings=list(wording.warnings(evidence, apart, recommended)),
        notes=list(wording.notes(evidence, honest, recommended)),
    )


def _effect(evidence: Evidence, kinds: dict[str, Mask], threshold: float) -> Effect:
    over, real = evidence.suspicion >= threshold, evidence.ordinary | evidence.bad
    flagged, rounds = evidence.per_client(real & over), evidence.per_client(real)
    most_first = np.argsort(-flagged, kind="stable")[: np.count_nonzero(flagged)]
    return {
        "threshold": threshold,
        "flagged": {kind: int((chosen & over).sum()) for kind, chosen in kinds.items()},
        "clients": [
            {"id": evidence.run.ids[i], "flagged": int(flagged[i]), "rounds": int(rounds[i])}
            for i in most_first
        ],
    }


def _to_look_into(evidence: Evidence, apart: Mask, threshold: float) -> list[StandingOut]:
    run, ranked = evidence.run, Ranked(evidence, apart)
    flagged = evidence.per_client(apart & (evidence.suspicion >= threshold))
    found: list[StandingOut] = [
        {
            "id": run.ids[i],
            "flagged": int(flagged[i]),
            "rounds": int(count),
            "highest": float(evidence.suspicion[row]),
            "round": run.rounds[run.verdicts["round"][row]].number,
            "reasons": list(run.notes[run.verdicts["note"][row]][1]),
        }
        for i, count, row in zip(ranked.clients, ranked.counts, ranked.highest_rows(), strict=True)
    ]
    return sorted(found, key=lambda client: (-client["flagged"], -client["highest"]))
