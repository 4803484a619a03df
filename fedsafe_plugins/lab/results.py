"""A grid's results as a table, a CSV file and plots."""

import csv
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

from fedsafe_plugins.lab.detection import Measures
from fedsafe_plugins.lab.display import Curve, escape_formula, markdown_table, plot_panels
from fedsafe_plugins.lab.fingerprints import fingerprint
from fedsafe_plugins.lab.grid import Row

# Each measure's heading, scale and decimals.
COLUMNS = {
    "accuracy": ("Accuracy %", 100, 1),
    "success": ("ASR or BA %", 100, 1),
    "rule": ("Rule %", 1, 1),
    "helpful_loss": ("Helpful loss", 1, 3),
    "tpr": ("TPR", 1, 3),
    "fpr": ("FPR", 1, 3),
    "lifespan": ("Lifespan", 1, 1),
}
CSV_MEASURES = (*list(COLUMNS)[:-1], "cut_error", "worst_fpr", "lifespan")

Results = dict[str, dict[str, dict[str, list[Measures]]]]
"""By task, attack and defense, the measures of each seed."""


def write_results(rows: Sequence[Row], cells: Mapping[str, Measures], output: Path) -> str:
    """Write results.csv, table.md and one plot a task. Returns the table."""
    results: Results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    with (output / "results.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["task", "attack", "defense", "seed", *CSV_MEASURES])
        for row in rows:
            saved = cells[row.cell.key]
            measures = {**dict.fromkeys(CSV_MEASURES), **saved}
            measures["success"] = saved.get("success", {}).get(fingerprint(row.goal))
            results[row.task][row.attack][row.defense].append(measures)
            labels = map(escape_formula, (row.task, row.attack, row.defense))
            writer.writerow([*labels, row.cell.seed, *map(measures.get, CSV_MEASURES)])
    table = "\n".join(_table(task, attacks) for task, attacks in results.items())
    (output / "table.md").write_text(table, encoding="utf-8")
    for task, attacks in results.items():
        _plot(attacks, output / f"{re.sub(r'[^A-Za-z0-9.]+', '-', task).strip('-')}.png")
    return table


def _table(task: str, attacks: Mapping[str, Mapping[str, list[Measures]]]) -> str:
    runs = [run for defenses in attacks.values() for seeds in defenses.values() for run in seeds]
    shown = [column for column in COLUMNS if any(run[column] is not None for run in runs)]
    headings = ["Attack", "Defense", *(COLUMNS[column][0] for column in shown)]
    rows = (
        [attack, defense, *(_spread(seeds, column) for column in shown)]
        for attack, defenses in attacks.items()
        for defense, seeds in defenses.items()
    )
    return f"## {task}\n\n{markdown_table(headings, rows)}"


def _spread(seeds: list[Measures], column: str) -> str:
    _, scale, decimals = COLUMNS[column]
    values = [scale * measures[column] for measures in seeds if measures[column] is not None]
    if not values:
        return ""
    spread = f" ± {stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{decimals}f}{spread}"


def _plot(attacks: Mapping[str, Mapping[str, list[Measures]]], path: Path) -> None:
    panels: dict[str, dict[str, Curve]] = defaultdict(dict)
    axes: dict[str, object] = {"xlabel": "round", "ylabel": "accuracy"}
    for attack, defenses in attacks.items():
        for place, (defense, seeds) in enumerate(defenses.items()):
            if "accuracies" in seeds[0]:
                by_round = zip(*(measures["accuracies"] for measures in seeds), strict=True)
                panels[attack][defense] = list(enumerate(map(fmean, by_round), start=1))
            else:  # A language model is questioned once, at the end.
                panels[attack][defense] = [(place, measures["rule"]) for measures in seeds]
                axes = {"xticks": [], "ylabel": "Rule %"}
    plot_panels(panels, path, **axes)
