"""The tables and plots of both benchmarks."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

NO_DEFENSE, REMOVED = "no defense", "attackers removed"
"""The two reference rows."""

Curve = Sequence[tuple[float, float | None]]
"""Points as (x, y). None leaves a gap."""

_FORMULA_STARTS = tuple("=+-@\t\r")
_PANELS_ACROSS = 4
_MARKERS = "os^vD<>p"


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table in Markdown."""
    lines = [headings, ["---"] * len(headings), *rows]
    lines = [[field.replace("|", r"\|") for field in line] for line in lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def escape_formula(label: str) -> str:
    """Keep a spreadsheet from running a label as a formula."""
    return f"'{label}" if label.startswith(_FORMULA_STARTS) else label


def unescape_formula(field: str) -> str:
    """The label that `escape_formula` was given."""
    return field.removeprefix("'") if field[1:].startswith(_FORMULA_STARTS) else field


def plot_panels(panels: Mapping[str, Mapping[str, Curve]], path: Path, **options: Any) -> None:
    """Draw one panel per title, with a curve per defense. `options` are those of the axes."""
    from matplotlib.figure import Figure

    columns = min(_PANELS_ACROSS, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(3.6 * columns + 2.5, 2.8 * rows), layout="constrained")
    styles, lines = {NO_DEFENSE: "kx:", REMOVED: "k+--"}, {}
    for index, (title, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, index, title=title)
        axes.locator_params(axis="x", integer=True)
        axes.set(**options)
        for defense, points in curves.items():
            # Equal curves are common, so each has a hollow marker of its own.
            rank = len(styles) - 2
            style = styles.setdefault(defense, f"C{rank}{_MARKERS[rank % len(_MARKERS)]}-")
            [lines[defense]] = axes.plot(*zip(*points, strict=True), style, fillstyle="none")
    figure.legend(lines.values(), lines.keys(), loc="outside right upper")
    figure.savefig(path, dpi=110)
