"""`fedsafe bench --ray`. It is here because Ray comes with Flower, and is kept offline alike."""

import subprocess
import sys

import pytest

GRID = """
seeds: [1]
tasks: {digits: {model: mlp, width: 16, clients: 6, attackers: 1, per_round: 6, rounds: 2}}
attacks: {IPMA: ipma}
defenses: {auto: auto}
"""


@pytest.mark.any_flower
def test_a_grid_gives_the_same_results_on_a_local_cluster(tmp_path):
    (tmp_path / "grid.yaml").write_text(GRID)
    for name, options in {"here": ["--jobs", "1"], "ray": ["--ray", "local"]}.items():
        command = ["-m", "fedsafe_plugins.cli", "bench", "grid.yaml", "--output", name, *options]
        result = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()[-3000:]
    assert (tmp_path / "ray/results.csv").read_text() == (tmp_path / "here/results.csv").read_text()
