"""The sentences that explain a recommendation, and say how far to rely on it."""

from collections.abc import Iterator

import numpy as np

from fedsafe_plugins.audit.calibration.evidence import Evidence, Mask, calibratable
from fedsafe_plugins.audit.calibration.rule import (
    DEFAULT_THRESHOLD,
    REPLIES_PER_FLAG,
    ROUNDS_PER_FLAG,
)
from fedsafe_plugins.audit.report.wording import counted
from fedsafe_plugins.audit.text import shortened

MAX_ID = 40
MAX_NAMED = 5
WEAKEST_PLAIN_ATTACK = 1.2
AIM = (
    f"The aim is to flag at most {1 / REPLIES_PER_FLAG:.0%} of honest replies, and at most "
    f"{1 / ROUNDS_PER_FLAG:.0%} of any honest client's rounds."
)


def why(evidence: Evidence, honest: Mask, threshold: float, decider: int | None) -> str:
    """The reason for a recommended threshold."""
    if not honest.any():
        return "No reply can be taken as honest, so nothing speaks against the default."
    result = f"{_flagged(evidence, honest, threshold)} replies that are taken as honest"
    if threshold == DEFAULT_THRESHOLD:
        return f"{AIM} The default meets it, and flags {result}."
    cause = ""
    if decider is not None:
        rounds = _flagged(evidence, honest & (evidence.client == decider), DEFAULT_THRESHOLD)
        cause = f", and {_name(evidence, decider)} in {rounds} rounds"
    return (
        f"{AIM} This is the lowest threshold that meets it, and it flags {result}. "
        f"The default would flag {_flagged(evidence, honest, DEFAULT_THRESHOLD)}{cause}."
    )


def warnings(evidence: Evidence, apart: Mask, threshold: float) -> Iterator[str]:
    """What the recommended threshold would let through."""
    suspicion = evidence.suspicion
    raised = threshold > DEFAULT_THRESHOLD
    doubtful = apart | evidence.bad
    before = evidence.per_client(doubtful & (suspicion >= DEFAULT_THRESHOLD))
    after = evidence.per_client(doubtful & (suspicion >= threshold))
    if (eased := after < before).any():
        yield (
            f"A threshold of {threshold} lets through replies that the default flags, from clients "
            f"that stand out or are known to be bad: {_names(evidence, eased)}. Keep the default "
            "until you have cleared or blocked them."
        )
    if (missed := (evidence.per_client(evidence.bad) > 0) & (before == 0)).any():
        yield (
            "Not even the default threshold flags these bad clients: "
            f"{_names(evidence, missed)}. List them under `block`."
        )
    if (evidence.drilled & (suspicion < threshold)).any():
        default = _flagged(evidence, evidence.drilled, DEFAULT_THRESHOLD)
        yield (
            f"A threshold of {threshold} catches only "
            f"{_flagged(evidence, evidence.drilled, threshold)} drilled replies."
            + (f" The default catches {default}." if raised else "")
        )
    spared = evidence.ordinary & ~apart & (suspicion >= DEFAULT_THRESHOLD) & (suspicion < threshold)
    if (unchecked := (evidence.per_client(spared) > 0) & ~evidence.vouched).any():
        yield (
            "The higher threshold assumes that these clients are honest, because they score like "
            f"most others: {_names(evidence, unchecked)}. If most clients could be attackers, "
            "keep the default."
        )
    if threshold > WEAKEST_PLAIN_ATTACK:
        yield (
            f"Plain attacks score from about {WEAKEST_PLAIN_ATTACK} up, so a threshold of "
            f"{threshold} can miss some. If only a few honest clients need it, you can keep the "
            "default and list them under `trust`."
        )


def notes(evidence: Evidence, honest: Mask, threshold: float) -> Iterator[str]:
    """What limits the evidence."""
    run, defense = evidence.run, evidence.defense
    used = [round for round, scored in zip(run.rounds, evidence.rounds, strict=True) if scored]
    if len(used) < ROUNDS_PER_FLAG or honest.sum() < REPLIES_PER_FLAG:
        yield (
            f"This run is too short to tell: it has {counted(len(used), 'round')} and "
            f"{counted(int(honest.sum()), 'honest reply', 'honest replies')}. Monitor at least "
            f"{ROUNDS_PER_FLAG} rounds and {REPLIES_PER_FLAG} honest replies."
        )
    if enforced := sum(round.mode == "enforce" for round in used):
        yield (
            f"The guard was enforcing in {enforced:,} of {counted(len(used), 'round')}, so the "
            "run's own threshold shaped the later scores, and the other rows are estimates. "
            "A run with `mode: monitor` gives exact counts."
        )
    else:
        yield (
            "These counts are for the run as it was monitored. Enforcing excludes the flagged "
            "replies, which changes the later rounds."
        )
    if unscored := len(run.rounds) - len(used):
        old = " Release 0.1.0 scored on another scale." * any(x.version == 1 for x in run.rounds)
        yield f"This leaves out {counted(unscored, 'round')} without suspicion scores.{old}"
    if evidence.overruled:
        yield (
            f"This leaves out {counted(evidence.overruled, 'client')} that the run blocked or "
            "trusted, because no threshold affects such a client."
        )
    for other in (name for name in calibratable(run) if name != defense):
        yield f"{other} has a threshold of its own. Calibrate it with --defense {other}."
    if threshold != evidence.logged_threshold:
        yield (
            f"The run had a threshold of {evidence.logged_threshold}, and can't be resumed with "
            "another. Use a new `output_dir`, and `start_from` if you want to keep the model."
        )


def _flagged(evidence: Evidence, chosen: Mask, threshold: float) -> str:
    return f"{(evidence.suspicion[chosen] >= threshold).sum():,} of {chosen.sum():,}"


def _name(evidence: Evidence, client: int) -> str:
    return f"'{shortened(evidence.run.ids[client], MAX_ID)}'"


def _names(evidence: Evidence, clients: Mask) -> str:
    places = np.flatnonzero(clients).tolist()
    named = ", ".join(_name(evidence, place) for place in places[:MAX_NAMED])
    return f"{named} and {len(places) - MAX_NAMED:,} more" if len(places) > MAX_NAMED else named
