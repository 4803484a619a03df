"""A benchmark's results as JSON, a table, and a plot of precision by round."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsafe_hooks import ConfigError
from fedsafe_plugins.lab.detection import Measures, detection_rates
from fedsafe_plugins.lab.display import Curve, markdown_table, plot_panels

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


def detection(rounds: list[Counter[str]]) -> Measures:
    """TPR, FPR and precision over all replies, and the counts behind them by round."""
    by_round = [{**each, "precision": detection_rates([each])["precision"]} for each in rounds]
    return {**detection_rates(rounds), "rounds": by_round}


def write_results(folder: Path, settings: Mapping[str, Any], rows: list[Measures]) -> str:
    """Write results.json, table.md and precision.png. Returns the table."""
    content = {"version": VERSION, "settings": settings, "rows": rows}
    (folder / RESULTS).write_text(json.dumps(content, indent=1, default=str), encoding="utf-8")
    table = _table(rows)
    (folder / "table.md").write_text(table, encoding="utf-8")
    _plot(rows, folder / "precision.png")
    return table


def read_results(folder: Path) -> tuple[dict[str, Any], list[Measures]]:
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


def _table(rows: list[Measures]) -> str:
    shown = {key: form for key, form in COLUMNS.items() if any(key in row for row in rows)}
    lines = [
        ["" if row.get(key) is None else form.format(row[key]) for key, (_, form) in shown.items()]
        for row in rows
    ]
    return markdown_table([heading for heading, _ in shown.values()], lines)


def _plot(rows: list[Measures], path: Path) -> None:
    panels: dict[str, dict[str, Curve]] = defaultdict(dict)
    for row in rows:
        if row.get("tpr") is not None:
            curves = panels[f"{row['attack']}, {row['attackers']:.0%} attackers"]
            curves[row["defense"]] = list(enumerate((r["precision"] for r in row["rounds"]), 1))
    if panels:
        plot_panels(panels, path, xlabel="round", ylabel="precision", ylim=(-0.05, 1.05))
