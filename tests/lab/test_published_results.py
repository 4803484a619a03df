"""Detection is no worse than the published results say, and the manual shows those results."""

import csv
import json
import runpy
from pathlib import Path

import pytest

from fedsafe_plugins.lab.cell import run_cell
from fedsafe_plugins.lab.suite.definition import read_suite
from fedsafe_plugins.lab.suite.results import read_results
from fedsafe_plugins.lab.suite.running import run_suite

FOLDER = Path(__file__).parents[2] / "benchmarks/suite"
SUITE = read_suite()
# Another processor rounds differently, and a few test examples or verdicts then change sides.
TOLERANCE = 3
# Cells of the tuning half, on data that comes with scikit-learn.
CELLS = {
    ("digits-mlp", "ten clients"): ["none", "PoisonedFL", "label swap", "blended"],
    ("digits-mlp", "hospitals"): ["none", "late IPMA"],
    ("digits-mlp", "two clients"): ["late IPMA"],
    ("digits-cnn", "six clients"): ["overshoot"],
    ("breast-cancer", "five clients"): ["none", "IPMA"],
}


@pytest.fixture(scope="module")
def published():
    return {(x.defense, x.cell): x for x in read_results(FOLDER / "results.csv")}


def test_detection_has_not_regressed(published):
    cases = [x for x in SUITE.cases() if x.attack_label in CELLS.get((x.family, x.federation), ())]

    def run_cells(cells):
        return {key: run_cell(x, Path(), None) for key, x in {x.key: x for x in cells}.items()}

    results = run_suite(cases, {"auto": "auto", "median": "median"}, [1], run_cells)
    assert len(results) == 3 * sum(map(len, CELLS.values()))
    for result in results:
        before = published[result.defense, result.cell]
        if result.defense == "no defense":  # An attack that got weaker would flatter every defense.
            assert result.damage >= 0.8 * before.damage - TOLERANCE, result
        elif not result.refused or not before.refused:
            assert result.damage <= before.damage + TOLERANCE, result
            assert result.false_alarms <= before.false_alarms + TOLERANCE, result


def test_every_defense_has_a_result_in_every_cell_that_counts(published):
    cells = {(x.family, x.federation, x.attack_label, 1) for x in SUITE.cases()}
    assert {cell for defense, cell in published if defense == "no defense"} == cells
    counted = {cell for cell in cells if published["no defense", cell].counts}
    for name in SUITE.defenses:
        assert {cell for defense, cell in published if defense == name} == counted, name


def test_each_baseline_runs_with_the_setting_that_did_best_in_tuning():
    rows = list(csv.DictReader((FOLDER / "tuning.csv").read_text().splitlines()))
    damage = {row["setting"]: float(row["mean_damage"]) for row in rows}
    for name, settings in SUITE.defenses.items():
        tried = [damage[json.dumps(setting)] for setting in settings]
        assert tried[0] == min(tried), name


def test_the_manuals_tables_are_made_from_the_results():
    for path, text in runpy.run_path(str(FOLDER / "update_manual.py"))["pages"]().items():
        assert "<!-- end -->" in text
        assert path.read_text(encoding="utf-8") == text, "Run benchmarks/suite/update_manual.py"
