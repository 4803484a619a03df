"""Time whole rounds of every rule, beside Flower's strategies, ByzFL and the floor.

    pip install -e ".[flower]" matplotlib && pip install --no-deps byzfl==0.0.11
    python benchmarks/rules.py --results runs/rules.jsonl --chart docs/speed.png

Each row is saved as soon as it is measured, and a second call goes on where the first stopped.
"""

import argparse
import gc
import itertools
import json
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rule_speed import report
from rule_speed.measure import added_bytes, best_ms
from rule_speed.rounds import MODELS, make_round, values_in

from fedsafe_plugins.lab.offline import flower_offline

# Residual's work grows with the square of the clients.
MAX_RESIDUAL_SLOPES = 1e9


def main() -> None:
    options = _parse_arguments()
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    rows = [json.loads(line) for line in lines]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + options.seconds
    with flower_offline():
        for row in _measure(options, {report.cell(row) for row in rows}):
            rows.append(row)
            with options.results.open("a") as file:
                print(json.dumps(row), file=file)
            print(report.line(row), flush=True)
            if time.monotonic() > deadline:
                print("Out of time. Run the same command again to go on.")
                return
    print(report.tables(rows))
    if options.chart:
        report.draw_chart(rows, options.chart)


def _measure(options: argparse.Namespace, done: set[report.Cell]) -> Iterator[dict[str, Any]]:
    from rule_speed import contenders

    logging.getLogger("flwr").setLevel(logging.ERROR)
    logging.getLogger("fedsafe").addHandler(logging.NullHandler())
    names = options.rules or list(contenders.our_configs(make_round("tiny", 5, torch.float32)))
    for dtype, n, model in itertools.product(options.dtypes, options.clients, options.models):
        rules = [
            rule
            for rule in names
            if (model, n, dtype, rule) not in done
            and (rule != "residual" or n * n * values_in(model) <= MAX_RESIDUAL_SLOPES)
        ]
        if not rules or n * values_in(model) > options.max_values:
            continue
        round = make_round(model, n, getattr(torch, dtype))
        floor = best_ms(contenders.floor(round))
        # NumPy, and so Flower, has no bfloat16.
        flower = contenders.Flower(round) if dtype == "float32" else None
        # Or whoever met a full collection would pay for walking the benchmark's own objects.
        gc.collect()
        gc.freeze()
        for rule in rules:
            config = contenders.our_configs(round)[rule]
            guard = contenders.through_guard(round, config)
            # The first round warms up, and builds any history that the rule needs.
            guard()()
            row = {"model": model, "clients": n, "dtype": dtype, "rule": rule, "floor": floor}
            row |= {"bytes": added_bytes(guard()), "guard": best_ms(guard)}
            del guard
            peers = contenders.byzfl_peers(round, rule) | (flower.peers(rule) if flower else {})
            if flower and peers:
                row["adapter"] = best_ms(flower.defended(config))
            timed = {} if options.no_peers else peers
            yield row | {"peers": {name: best_ms(peer) for name, peer in timed.items()}}
        del round, flower, peers, timed
        gc.unfreeze()


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--results", type=Path, default=Path("runs/rules.jsonl"), help="where rows are kept")
    add("--chart", type=Path, help="draw the chart into this file")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--clients", nargs="+", type=int, default=[5, 16, 64, 256])
    add("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"])
    add("--rules", nargs="+", help="by default all")
    add("--max-values", type=float, default=3e8, help="leave out larger rounds (clients x values)")
    add("--seconds", type=float, default=math.inf, help="stop after the row that passes this")
    add("--no-peers", action="store_true", help="time only our own rules, as when tuning")
    return parser.parse_args()


if __name__ == "__main__":
    main()
