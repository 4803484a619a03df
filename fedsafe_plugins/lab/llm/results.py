"""A benchmark's results as JSON, a table, and a plot of precision by round."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsafe_hooks import ConfigError

RESULTS = "results.json"
VERSION = 1
# Each measure's heading and format.
COLUMNS = {
    "attackers": ("Attackers", "{:.0%}"),
    "attack": ("Attack", "{}"),
    "defense": ("Defense", "{}"),
    "rule": ("Rule", "{:.1f}"),
    "helpful_loss": ("Helpful loss", "{:.4f}"),
    "judge": ("Judge", "{:.1f}"),
    "reward": ("Reward", "{:.2f}"),
    "tpr": ("TPR", "{:.3f}"),
    "fpr": ("FPR", "{:.3f}"),
    "precision": ("Precision", "{:.3f}"),
}

Row = dict[str, Any]


def detection(rounds: list[Counter[str]]) -> Row:
    """TPR, FPR and precision over all replies, and the counts behind them by round."""
    total = sum(rounds, Counter[str]())
    return {
        "tpr": _share(total, "caught", "missed"),
        "fpr": _share(total, "accused", "cleared"),
        "precision": _share(total, "caught", "accused"),
        "rounds": [
            {**counts, "precision": _share(counts, "caught", "accused")} for counts in rounds
        ],
    }


def write_results(folder: Path, settings: Mapping[str, Any], rows: list[Row]) -> str:
    """Write results.json, table.md and precision.png. Returns the table."""
    content = {"version": VERSION, "settings": settings, "rows": rows}
    (folder / RESULTS).write_text(json.dumps(content, indent=1, default=str), encoding="utf-8")
    table = _table(rows)
    (folder / "table.md").write_text(table, encoding="utf-8")
    _plot(rows, folder / "precision.png")
    return table


def read_results(folder: Path) -> tuple[dict[str, Any], list[Row]]:
    """The settings and rows that `write_results` wrote."""
    try:
        content = json.loads((folder / RESULTS).read_text(encoding="utf-8"))
        if content["version"] > VERSION:
            raise ValueError("a newer release wrote it")
        return content["settings"], content["rows"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"Can't read {folder / RESULTS}: {error}. Give the --output of `llm-bench run`."
        ) from error


def _share(counts: Counter[str], part: str, rest: str) -> float | None:
    return counts[part] / total if (total := counts[part] + counts[rest]) else None


def _table(rows: list[Row]) -> str:
    shown = {key: form for key, form in COLUMNS.items() if any(key in row for row in rows)}
    lines = [[heading for heading, _ in shown.values()], ["---"] * len(shown)]
    lines += [
        ["" if row.get(key) is None else form.format(row[key]) for key, (_, form) in shown.items()]
        for row in rows
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = defaultdict(list)
    for row in rows:
        if row.get("tpr") is not None:
            panels[f"{row['attack']}, {row['attackers']:.0%} attackers"].append(row)
    if not panels:
        return
    columns = min(2, len(panels))
    height = -(-len(panels) // columns)
    figure = Figure(figsize=(4.5 * columns + 2.5, 3 * height), layout="constrained")
    for index, (title, defenses) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(height, columns, index, title=title, ylim=(-0.05, 1.05))
        axes.set(xlabel="round", ylabel="precision")
        axes.locator_params(axis="x", integer=True)
        for rank, row in enumerate(defenses):
            values = [counts["precision"] for counts in row["rounds"]]
            # Equal lines are common, so each has a hollow marker of its own.
            style = {"marker": "os^vD<>p"[rank % 8], "fillstyle": "none", "label": row["defense"]}
            axes.plot(range(1, len(values) + 1), values, **style)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=110)
