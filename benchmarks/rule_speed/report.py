"""The measured rows as Markdown tables and as a chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rule_speed.rounds import MODELS, values_in

Row = dict[str, Any]
Cell = tuple[str, int, str, str]

# How many times as fast as the fastest peer, from 16 clients and a million values up.
TARGETS = {
    **dict.fromkeys(["median", "trimmed-mean"], 10),
    **dict.fromkeys(["krum", "multi-krum", "geometric-median", "bulyan"], 4),
    **dict.fromkeys(["norm-clip", "centered-clip", "nnm"], 2),
}
MAX_MS_BEHIND = 1
MAX_TENFOLD_RATIO = 12


def cell(row: Row) -> Cell:
    return row["model"], row["clients"], row["dtype"], row["rule"]


def line(row: Row) -> str:
    times = {key: row[key] for key in ("floor", "guard", "adapter") if key in row} | row["peers"]
    figures = ", ".join(f"{name} {_figure(ms)}" for name, ms in times.items())
    return f"{_round_name(row)}, {row['rule']}: {figures} ms"


def tables(rows: Sequence[Row]) -> str:
    rows = sorted(rows, key=lambda r: (r["dtype"] != "float32", list(MODELS).index(r["model"])))
    lora = [row for row in rows if cell(row)[:3] == ("lora", 16, "float32")]
    return "\n\n".join([_times(lora), _ratios(rows), _targets(rows)])


def draw_chart(rows: Sequence[Row], path: Path) -> None:
    """For each rule, one dot for every large round."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for offset, clients, colour in ((-0.2, 16, "C0"), (0, 64, "C1"), (0.2, 256, "C2")):
        shown = [row for row in _large(rows) if row["clients"] == clients]
        places = [list(TARGETS).index(row["rule"]) + offset for row in shown]
        axes.plot(list(map(_ratio, shown)), places, "o", c=colour, ms=5, label=f"{clients} clients")
    axes.plot(list(TARGETS.values()), range(len(TARGETS)), "k|", markersize=20, label="target")
    axes.set_yticks(range(len(TARGETS)), list(TARGETS))
    axes.set_xscale("log")
    ticks = [1, 2, 4, 10, 20, 40]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xlabel("Speed of a whole round through Guard, relative to the fastest peer")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, markerscale=0.8)
    figure.savefig(path, dpi=110)


def _times(rows: Sequence[Row]) -> str:
    names = ["guard", "adapter", "flower", "byzfl", "byzfl-numpy"]
    header = ["Rule", "Guard", "Flower adapter", "Flower", "ByzFL", "ByzFL on NumPy"]
    body = [[row["rule"], *(_figure((row | row["peers"]).get(n)) for n in names)] for row in rows]
    return _table(header, body)


def _ratios(rows: Sequence[Row]) -> str:
    rounds: dict[str, dict[str, Row]] = {}
    for row in rows:
        rounds.setdefault(_round_name(row), {})[row["rule"]] = row
    body = [
        [
            name,
            _figure(next(iter(rules.values()))["floor"]),
            *(_result(rules[rule]) if rule in rules else "" for rule in ["mean", *TARGETS]),
        ]
        for name, rules in rounds.items()
    ]
    return _table(["Round", "Floor", "mean", *TARGETS], body)


def _targets(rows: Sequence[Row]) -> str:
    by_cell = {cell(row): row for row in rows}
    behind = [row for row in rows if row["peers"] and row["rule"] != "mean"]
    on_flower = [row for row in rows if "adapter" in row and "flower" in row["peers"]]
    sized = [row for row in rows if _is_large(row) and row["bytes"] is not None]
    tenfold = [
        (row["guard"] / small["guard"], row)
        for row in rows
        if row["model"] == "flat-10m" and (small := by_cell.get(("flat-1m", *cell(row)[1:])))
    ]
    body = [
        _target(
            f"{rule}: {target}x the fastest peer",
            [(_ratio(row), row) for row in _large(rows) if row["rule"] == rule],
            at_least=target,
        )
        for rule, target in TARGETS.items()
    ]
    body += [
        _target(
            f"Guard: at most {MAX_MS_BEHIND} ms behind any peer",
            [(row["guard"] - min(row["peers"].values()), row) for row in behind],
            at_most=MAX_MS_BEHIND,
        ),
        _target(
            f"Adapter: at most {MAX_MS_BEHIND} ms behind Flower",
            [(row["adapter"] - row["peers"]["flower"], row) for row in on_flower],
            at_most=MAX_MS_BEHIND,
        ),
        _target(
            "Added memory: at most 1x the allowance",
            [(row["bytes"] / _allowance(row), row) for row in sized],
            at_most=1,
        ),
        _target(
            f"10x the values: at most {MAX_TENFOLD_RATIO}x the time",
            tenfold,
            at_most=MAX_TENFOLD_RATIO,
        ),
    ]
    return _table(["Target", "Rounds that meet it", "Worst", "Where"], filter(None, body))


def _target(
    name: str, results: list[tuple[float, Row]], at_least: float = 0, at_most: float = 0
) -> list[str]:
    if not results:
        return []
    met = sum(value >= at_least if at_least else value <= at_most for value, _ in results)
    worst, row = (min if at_least else max)(results, key=lambda result: result[0])
    where = _round_name(row) if at_least else f"{_round_name(row)}, {row['rule']}"
    return [name, f"{met} of {len(results)}", _figure(worst), where]


def _allowance(row: Row) -> float:
    """A quarter of the updates, two models, and a history's float32 vector."""
    history = 4 * (row["rule"] == "centered-clip") + (row["rule"] == "flair")
    itemsize = 4 if row["dtype"] == "float32" else 2
    return values_in(row["model"]) * ((row["clients"] / 4 + 2) * itemsize + history)


def _is_large(row: Row) -> bool:
    return row["clients"] >= 16 and values_in(row["model"]) >= 1e6


def _large(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if _is_large(row) and row["peers"] and row["rule"] in TARGETS]


def _ratio(row: Row) -> float:
    return min(row["peers"].values()) / row["guard"]


def _result(row: Row) -> str:
    if not row["peers"]:
        return _figure(row["guard"])
    text = f"{_figure(row['guard'])} ({_ratio(row):.1f}x)"
    missed = _is_large(row) and _ratio(row) < TARGETS.get(row["rule"], 0)
    return f"*{text}*" if missed else text


def _round_name(row: Row) -> str:
    return f"{row['model']} x {row['clients']}{'' if row['dtype'] == 'float32' else ', bf16'}"


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"


def _table(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
