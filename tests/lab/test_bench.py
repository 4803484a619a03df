import csv
import subprocess
import sys

import pytest
from click.testing import CliRunner

from fedsafe_plugins.cli import main

GRID = """
seeds: [1, 2]
tasks:
  =digits: {model: mlp, width: 16, clients: 8, attackers: 2, per_round: 8, rounds: 6, epochs: 1,
            batch_size: 32, learning_rate: 0.2}
attacks: {IPMA: {name: ipma, epsilon: 8}, flip: {name: tlfa, boost: 4}}
defenses: {auto: auto, flshield: flshield}
"""


def bench(folder, grid):
    (folder / "grid.yaml").write_text(grid)
    arguments = ["bench", str(folder / "grid.yaml"), "--output", str(folder), "--jobs", "1"]
    return CliRunner().invoke(main, arguments)


def test_a_grid_runs_reports_and_resumes(tmp_path):
    result = bench(tmp_path, GRID)
    assert result.exit_code == 0, result.output
    table = (tmp_path / "results.csv").read_text()
    rows = {(r["attack"], r["defense"], r["seed"]): r for r in csv.DictReader(table.splitlines())}
    assert len(rows) == 16
    accuracy = {defense: float(rows["IPMA", defense, "1"]["accuracy"]) for _, defense, _ in rows}
    assert accuracy["no defense"] + 0.2 < min(accuracy["auto"], accuracy["attackers removed"])
    assert float(rows["IPMA", "auto", "1"]["tpr"]) == 1
    assert float(rows["flip", "no defense", "1"]["success"]) > float(
        rows["flip", "attackers removed", "1"]["success"]
    )
    assert rows["IPMA", "auto", "1"]["task"] == "'=digits"
    assert "±" in (tmp_path / "table.md").read_text(encoding="utf-8")
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")

    lost, *kept = sorted((tmp_path / "cells").iterdir())
    written = [path.stat().st_mtime_ns for path in kept]
    lost.unlink()
    assert bench(tmp_path, GRID).exit_code == 0
    assert (tmp_path / "results.csv").read_text() == table
    assert [path.stat().st_mtime_ns for path in kept] == written


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("name: ipma", "name: imp", "Unknown attack"),
        ("epsilon", "epsilom", "Did you mean 'epsilon'"),
        ("auto: auto", "auto: autp", "Did you mean 'auto'"),
        ("per_round: 8", "per_round: 9", "per_round"),
        ("seeds", "seed", "Did you mean 'seeds'"),
    ],
)
def test_a_wrong_grid_is_refused_before_anything_runs(tmp_path, old, new, message):
    result = bench(tmp_path, GRID.replace(old, new))
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / "cells").exists()


def test_help_starts_without_torch():
    code = (
        "import sys; from fedsafe_plugins.cli import main; "
        "main(['--help'], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "demo" in result.stdout
