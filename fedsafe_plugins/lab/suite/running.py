"""Running a suite: first the references, and then each defense on the cases that count."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from fedsafe_hooks import ConfigError
from fedsafe_plugins.lab.cell import Cell
from fedsafe_plugins.lab.defense_entries import needs_server, sized_for
from fedsafe_plugins.lab.detection import Measures
from fedsafe_plugins.lab.display import NO_DEFENSE
from fedsafe_plugins.lab.fingerprints import fingerprint
from fedsafe_plugins.lab.suite.damage import LEAST_DAMAGE, attack_damage, honest_damage
from fedsafe_plugins.lab.suite.definition import Case
from fedsafe_plugins.lab.suite.results import Result

RunCells = Callable[[Sequence[Cell]], Mapping[str, Measures]]
"""Gives the measures of some cells, by their keys."""


@dataclass(frozen=True)
class _References:
    """The runs with no defense: under the attack, with no attack, and without the attackers."""

    case: Case
    undefended: Cell
    honest: Cell
    removed: Cell | None


def run_suite(
    cases: Sequence[Case],
    defenses: Mapping[str, Any],
    seeds: Sequence[int],
    run_cells: RunCells,
    lend_to_all: bool = False,
) -> list[Result]:
    """The result of no defense in every case, and of each defense in the cases that count."""
    lends = {label: needs_server(entry) or lend_to_all for label, entry in defenses.items()}
    if any(lends.values()) and (bare := [case for case in cases if not case.setting.server]):
        raise ConfigError(
            f"{max(lends, key=lends.__getitem__)} gets the server's examples, and {bare[0].family} "
            "has none. Give its task `server: 200`."
        )
    references = [_references(case, seed) for case, seed in product(cases, seeds)]
    known = dict(
        run_cells(
            [x for each in references for x in (each.undefended, each.honest, each.removed) if x]
        )
    )
    results = [_result(each, NO_DEFENSE, each.undefended, known) for each in references]
    counted = [each for each, result in zip(references, results, strict=True) if result.counts]
    planned = [
        (each, label, _defended(each, entry, lends[label]))
        for each, (label, entry) in product(counted, defenses.items())
    ]
    known |= run_cells([cell for *_, cell in planned])
    return results + [_result(*plan, known) for plan in planned]


def _references(case: Case, seed: int) -> _References:
    honest = Cell(case.setting, None, None, False, seed, case.siblings, lends=False, in_suite=True)
    if not case.attack:
        return _References(case, honest, honest, None)
    undefended = replace(honest, attack=case.attack, goals=(case.attack,))
    return _References(case, undefended, honest, replace(honest, removed=True))


def _defended(references: _References, entry: Any, lends: bool) -> Cell:
    case = references.case
    defenses, goals = (
        sized_for(entry, case.setting.per_round),
        (case.attack,) if case.attack else (),
    )
    return replace(references.undefended, defenses=defenses, lends=lends, goals=goals)


def _result(
    references: _References, label: str, cell: Cell, known: Mapping[str, Measures]
) -> Result:
    case, undefended, own = references.case, known[references.undefended.key], known[cell.key]

    def damage(run: Measures, against: Cell | None = references.removed) -> float:
        if case.attack and against:
            return attack_damage(run, known[against.key], case.attack)
        return honest_damage(run, undefended)

    # Removing clients moves the scores too, so the attack must also be worse than their honesty.
    harm = min(damage(undefended), damage(undefended, references.honest))
    # An operator whose defense refuses to go on has to run without one, so refusing gains nothing.
    outcomes = [own, undefended] if own["refused"] else [own]
    run = max((outcome for outcome in outcomes if "accuracy" in outcome), key=damage)
    return Result(
        half=case.half,
        family=case.family,
        federation=case.federation,
        attack=case.attack_label,
        kind=case.kind,
        seed=cell.seed,
        defense=label,
        server=cell.lends,
        counts=not case.attack or harm >= LEAST_DAMAGE,
        refused=bool(own["refused"]),
        skipped=own.get("skipped"),
        damage=round(damage(run), 2),
        lifespan=run["lifespan"],
        accuracy=round(100 * run["accuracy"], 1),
        success=_percent(run["success"].get(fingerprint(case.attack))),
        caught=_percent(own.get("tpr")),
        false_alarms=_percent(own.get("fpr")),
        worst_client=_percent(own.get("worst_fpr")),
    )


def _percent(share: float | None) -> float | None:
    return None if share is None else round(100 * share, 1)
