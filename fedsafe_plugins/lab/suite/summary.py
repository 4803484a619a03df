"""The suite's table and picture, made from its results alone."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from fedsafe_hooks import ConfigError
from fedsafe_plugins.audit.text import visible
from fedsafe_plugins.lab.display import NO_DEFENSE, markdown_table
from fedsafe_plugins.lab.suite.damage import LEAST_DAMAGE
from fedsafe_plugins.lab.suite.definition import HONEST
from fedsafe_plugins.lab.suite.results import Result

HALVES = ("reporting", "tuning")
GROUPS = {
    "Honest": (HONEST,),
    "Untargeted and label": ("untargeted", "label"),
    "Backdoor": ("backdoor",),
}

Ranking = Mapping[str, Sequence[Result]]
"""By label, each defense's results on the same cells, with the least mean damage first."""


def rank(results: Iterable[Result], half: str) -> Ranking:
    """Compare the defenses on the cells that count, and that all of them were tried on.

    Of two results for one defense and cell, the first is used.
    """
    by_defense: dict[str, dict[object, Result]] = defaultdict(dict)
    for result in results:
        if result.half == half and result.counts:
            by_defense[_label(result)].setdefault(result.cell, result)
    if not by_defense:
        return {}
    if not (shared := set.intersection(*map(set, by_defense.values()))):
        raise ConfigError(
            f"These results have no cell of the {half} half in common. Run every defense on the "
            "same families, with the same seed."
        )
    lists = {
        name: [x for x in own.values() if x.cell in shared] for name, own in by_defense.items()
    }
    return dict(sorted(lists.items(), key=lambda pair: (mean_damage(pair[1]), pair[0])))


def mean_damage(results: Iterable[Result]) -> float:
    """Every cell weighs the same."""
    return fmean(result.damage for result in results)


def figures(results: Sequence[Result]) -> dict[str, float | None]:
    """One defense's line of the table, by heading."""
    line: dict[str, float | None] = {"Mean damage": mean_damage(results)}
    for group, kinds in GROUPS.items():
        damages = [result.damage for result in results if result.kind in kinds]
        line[f"{group}: mean"] = fmean(damages) if damages else None
        line[f"{group}: worst"] = max(damages, default=None)
    alarms: dict[str, list[float]] = defaultdict(list)
    for result in results:
        if result.false_alarms is not None:
            alarms[result.family].append(result.false_alarms)
    clients = [result.worst_client for result in results if result.worst_client is not None]
    every = [rate for family in alarms.values() for rate in family]
    return line | {
        "False alarms: mean": fmean(every) if every else None,
        "False alarms: worst family": max(map(fmean, alarms.values()), default=None),
        "False alarms: worst client": max(clients, default=None),
    }


def table(ranking: Ranking) -> tuple[list[str], list[list[str]]]:
    """Headings and rows. Damage is in points, and false alarms are in percent."""
    lines = {label: figures(results) for label, results in ranking.items()}
    refusals = (sum(result.refused for result in results) for results in ranking.values())
    rows = (
        [label, *("" if x is None else f"{x:.1f}" for x in line.values()), str(refused)]
        for (label, line), refused in zip(lines.items(), refusals, strict=True)
    )
    return ["Defense", *next(iter(lines.values())), "Cells refused"], list(rows)


def markdown(ranking: Ranking) -> str:
    """The table, under a sentence that says what it rests on."""
    return f"{coverage(ranking)}\n\n{markdown_table(*table(ranking))}"


def coverage(ranking: Ranking) -> str:
    """A sentence that says what a table rests on."""
    results = next(iter(ranking.values()))
    honest, other, backdoor = (sum(x.kind in kinds for x in results) for kinds in GROUPS.values())
    return (
        f"The table covers {len(results)} cells: {honest} honest ones, {other} with an untargeted "
        f"or label attack, and {backdoor} with a backdoor."
    )


def plot(ranking: Ranking, path: Path) -> None:
    """A panel for each group of cells, with a bar for a defense's mean and a mark for its worst."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.4 + 0.25 * len(ranking)), layout="constrained")
    places, lines = range(len(ranking)), list(map(figures, ranking.values()))
    colours = ["0.6" if x == NO_DEFENSE else "C1" if x == "auto" else "C0" for x in ranking]
    panels = figure.subplots(1, len(GROUPS), sharex=True, sharey=True)
    for axes, group in zip(panels, GROUPS, strict=True):
        means, worst = ([line[f"{group}: {x}"] or 0 for line in lines] for x in ("mean", "worst"))
        bars = axes.barh(places, means, color=colours)
        marks = axes.scatter(worst, places, marker="|", color="k")
        axes.set(title=f"{group} cells", xlabel="Damage in points (lower is better)", xlim=(0, 102))
        axes.grid(axis="x", alpha=0.3)
    panels[0].set_yticks(places, ranking, parse_math=False)
    panels[0].set_ylim(len(ranking) - 0.4, -0.6)
    figure.legend([bars, marks], ["Mean", "Worst cell"], loc="outside upper right", ncols=2)
    figure.savefig(path, dpi=100)


def disagreements(results: Iterable[Result]) -> list[Result]:
    """The cells whose undefended runs differ so much between files that the tasks must differ."""
    first: dict[object, Result] = {}
    return [
        result
        for result in results
        if result.defense == NO_DEFENSE
        and result.kind == HONEST
        and abs(first.setdefault(result.cell, result).accuracy - result.accuracy) >= LEAST_DAMAGE
    ]


def _label(result: Result) -> str:
    return visible(result.defense) + " (server)" * result.server
