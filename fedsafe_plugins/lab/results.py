"""A grid's results as a table, a CSV file and plots."""

import csv
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

from fedsafe_plugins.lab.grid import NO_DEFENSE, REMOVED, Row, fingerprint
from fedsafe_plugins.lab.runner import Measures

# Each measure's heading, scale and decimals.
COLUMNS = {
    "accuracy": ("Accuracy %", 100, 1),
    "success": ("ASR or BA %", 100, 1),
    "rule": ("Rule %", 1, 1),
    "helpful_loss": ("Helpful loss", 1, 3),
    "tpr": ("TPR", 1, 3),
    "fpr": ("FPR", 1, 3),
}

Results = dict[str, dict[str, dict[str, list[Measures]]]]
"""By task, attack and defense, the measures of each seed."""


def write_results(rows: Sequence[Row], cells: Mapping[str, Measures], output: Path) -> str:
    """Write results.csv, table.md and one plot a task. Returns the table."""
    results: Results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    with (output / "results.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["task", "attack", "defense", "seed", *COLUMNS, "cut_error"])
        for row in rows:
            saved = cells[row.cell.key]
            measures = {**dict.fromkeys((*COLUMNS, "cut_error")), **saved}
            measures["success"] = saved.get("success", {}).get(fingerprint(row.goal))
            results[row.task][row.attack][row.defense].append(measures)
            labels = map(_as_text, (row.task, row.attack, row.defense))
            writer.writerow(
                [*labels, row.cell.seed, *(measures[c] for c in (*COLUMNS, "cut_error"))]
            )
    table = "\n".join(_table(task, attacks) for task, attacks in results.items())
    (output / "table.md").write_text(table, encoding="utf-8")
    for task, attacks in results.items():
        _plot(attacks, output / f"{re.sub(r'[^A-Za-z0-9.]+', '-', task).strip('-')}.png")
    return table


def _as_text(label: str) -> str:
    """Keep a spreadsheet from running a label as a formula."""
    return f"'{label}" if label.startswith(tuple("=+-@\t\r")) else label


def _table(task: str, attacks: Mapping[str, Mapping[str, list[Measures]]]) -> str:
    runs = [run for defenses in attacks.values() for seeds in defenses.values() for run in seeds]
    shown = [column for column in COLUMNS if any(run[column] is not None for run in runs)]
    lines = [["Attack", "Defense", *(COLUMNS[column][0] for column in shown)]]
    lines.append(["---"] * len(lines[0]))
    for attack, defenses in attacks.items():
        for defense, seeds in defenses.items():
            lines.append([attack, defense, *(_spread(seeds, column) for column in shown)])
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"## {task}\n\n{body}"


def _spread(seeds: list[Measures], column: str) -> str:
    _, scale, decimals = COLUMNS[column]
    values = [scale * measures[column] for measures in seeds if measures[column] is not None]
    if not values:
        return ""
    spread = f" ± {stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{decimals}f}{spread}"


def _plot(attacks: Mapping[str, Mapping[str, list[Measures]]], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(4, len(attacks))
    rows = -(-len(attacks) // columns)
    figure = Figure(figsize=(3.6 * columns + 2, 2.8 * rows), layout="constrained")
    names = list(dict.fromkeys(defense for defenses in attacks.values() for defense in defenses))
    styles = {name: f"C{i}-" for i, name in enumerate(names[2:])} | {
        NO_DEFENSE: "k:",
        REMOVED: "k--",
    }
    lines = {}
    for index, (attack, defenses) in enumerate(attacks.items(), start=1):
        axes = figure.add_subplot(
            rows, columns, index, title=attack, xlabel="round", ylabel="accuracy"
        )
        for defense, seeds in defenses.items():
            if "accuracies" not in seeds[0]:  # a language model is questioned once, at the end
                axes.set(xlabel="", xticks=[], ylabel="Rule %")
                rules = [measures["rule"] for measures in seeds]
                style = styles[defense].rstrip("-:") + ("x" if defense == NO_DEFENSE else "o")
                [lines[defense]] = axes.plot([names.index(defense)] * len(rules), rules, style)
                continue
            means = [
                fmean(values) for values in zip(*(m["accuracies"] for m in seeds), strict=True)
            ]
            [lines[defense]] = axes.plot(range(1, len(means) + 1), means, styles[defense])
    figure.legend(lines.values(), lines.keys(), loc="outside right upper")
    figure.savefig(path, dpi=110)
