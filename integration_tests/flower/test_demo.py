"""The demo, from a wheel, outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_installed_wheel_runs_the_demo_and_ends_with_a_report(tmp_path):
    pytest.importorskip("plotly")
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, ROOT], cwd=tmp_path, check=True
    )
    assert len(list(tmp_path.glob("site/*/py.typed"))) == 5
    result = subprocess.run(
        [sys.executable, "-m", "fedsafe_plugins.cli", "demo", "--output", "out"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, result.stderr[-3000:]
    undefended, defended = map(float, re.findall(r"Test accuracy, .*: ([\d.]+)%", result.stdout))
    assert defended > max(85, undefended + 20)
    assert len(re.findall(r"attacker . 12 of 12", result.stdout)) == 3
    assert (tmp_path / "out/report.html").is_file()
