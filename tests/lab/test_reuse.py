"""`fedsafe bench` reuses a saved result only while its code and its data stay the same."""

import csv
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from fedsafe_plugins.cli import main
from fedsafe_plugins.lab import fingerprints
from fedsafe_plugins.storage.codec import read_file, write_file
from fedsafe_plugins.storage.model_files import write_model

# Five cells: two without an attack, two with it, and one with the attackers removed.
GRID = """
seeds: [1]
tasks: {toy: {data: toy.npz, model: mlp, width: 4, clients: 4, attackers: 1, per_round: 4,
              rounds: 1, alpha: 100}}
attacks: {none: null, scale: scale}
defenses: {strict: {name: strict, notes: notes.txt, check: "my_checks:check"}}
"""
BUILT_IN = "attacks: {none: null, flip: sign-flip}\ndefenses: {auto: auto}"
FILES = {
    "bias.txt": "1",
    "my_model.py": """
from pathlib import Path
from torch import nn

def build(input_shape, classes):
    model = nn.Sequential(nn.Linear(*input_shape, 3), nn.Linear(3, classes))
    nn.init.constant_(model[0].bias, float(Path("bias.txt").read_text()))
    return model
""",
    "grid.yaml": GRID,
    "notes.txt": "one",
    "site/mine-1.dist-info/METADATA": "Name: mine\nVersion: 1\n",
    "site/mine-1.dist-info/top_level.txt": "my_attack\nmy_factor\n",
    "site/mine-1.dist-info/entry_points.txt": (
        "[fedsafe.defenses]\nstrict = my_defense.plugin:Strict\n"
        "[fedsafe.attacks]\nscale = my_attack:Scale\n"
    ),
    "code/my_defense/__init__.py": "",
    "code/my_defense/helper.py": "WEIGHT = 1.0\n",
    "code/my_defense/table.json": "[]\n",
    "code/my_defense/plugin.py": """
from pathlib import Path
from pydantic import ImportString
from fedsafe_plugins import Plugin, Score, hookimpl
from .helper import WEIGHT

class Strict(Plugin):
    notes: Path
    check: ImportString

    @hookimpl
    def score_clients(self, changes):
        return {id_: Score(WEIGHT if id_ == "0" else 1, "first") for id_ in changes.ids}
""",
    "code/my_attack.py": """
from fedsafe_plugins.lab.attacks import Attack
from my_factor import FACTOR

class Scale(Attack):
    def craft(self, changes, adversary):
        return FACTOR * changes
""",
    "code/my_factor.py": "FACTOR = -2\n",
    "code/my_checks.py": "def check(): pass\n",
    "code/my_plots.py": "",
}


def write_data(seed):
    x, y = np.random.default_rng(seed).normal(size=(40, 3)), np.arange(40) % 2
    np.savez("toy.npz", train_x=x, train_y=y, test_x=x, test_y=y)


def forget_plugins():
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def reused(output="out"):
    """Run the grid as a new process would, and return how many results it reused."""
    forget_plugins()
    arguments = ["bench", "grid.yaml", "--output", output, "--jobs", "1"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return int(re.search(r"Reused (\d) of 5 results", result.output)[1])


def append(path, text="# changed\n"):
    path.write_text(path.read_text() + text)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "code")
    write_data(0)
    yield tmp_path
    forget_plugins()


@pytest.mark.parametrize(
    ("file", "kept"),
    [
        ("code/my_defense/plugin.py", 3),
        ("code/my_defense/table.json", 3),
        ("code/my_checks.py", 3),
        ("notes.txt", 3),
        ("code/my_attack.py", 2),
        ("code/my_factor.py", 2),
        ("code/my_plots.py", 5),
    ],
)
def test_an_edit_costs_only_the_results_that_depend_on_it(folder, file, kept):
    assert reused() == 0
    append(folder / file)
    assert reused() == kept


def test_a_changed_helper_shows_in_the_results(folder):
    def caught():
        rows = csv.DictReader((folder / "out/results.csv").read_text().splitlines())
        return [row["tpr"] for row in rows if row["defense"] == "strict"][-1]

    assert (reused(), caught()) == (0, "0.0")
    append(folder / "code/my_defense/helper.py", "WEIGHT = 0.0\n")
    assert (reused(), caught()) == (3, "1.0")
    assert reused() == 5


def test_an_installed_plugins_helpers_are_the_rest_of_its_distribution(folder):
    shutil.move(folder / "site/mine-1.dist-info", folder / "code")
    (folder / "code/my_attack.py").write_text("import my_plots\n")
    assert [path.name for path in fingerprints.code_paths("my_attack")] == [
        "my_attack.py",
        "my_factor.py",
    ]


def test_data_counts_by_its_content():
    assert reused() == 0
    write_data(0)
    assert reused() == 5
    write_data(1)
    assert reused() == 0


def test_an_edit_to_our_code_costs_the_results_that_run_it(folder, monkeypatch):
    (folder / "grid.yaml").write_text(GRID[: GRID.index("attacks:")] + BUILT_IN)
    [package], original = fingerprints.package_paths("fedsafe_plugins"), fingerprints.package_paths
    copy = shutil.copytree(package, folder / "copy")
    monkeypatch.setattr(
        fingerprints, "package_paths", lambda x: [copy] if x == "fedsafe_plugins" else original(x)
    )
    assert reused() == 0
    append(copy / "defenses/baselines/krum.py")
    assert reused() == 5
    # Nothing imports a signal by name.
    append(copy / "defenses/auto/signals/backdoor.py")
    assert reused() == 3
    append(copy / "engine/screening.py")
    assert reused() == 0


def test_the_users_model_and_its_weights_count_by_their_content(folder):
    grid = GRID[: GRID.index("attacks:")] + BUILT_IN
    own = 'model: "my_model:build", start_from: start.safetensors'
    (folder / "grid.yaml").write_text(grid.replace("model: mlp", own))
    write_model(folder / "start.safetensors", {"0.weight": torch.ones(3, 3)})
    assert [reused(), reused()] == [0, 5]
    append(folder / "my_model.py")
    assert reused() == 0
    write_model(folder / "start.safetensors", {"0.weight": torch.eye(3)})
    assert reused() == 0
    (folder / "bias.txt").write_text("2")
    assert [reused(), reused()] == [0, 5]


def test_results_inside_a_plugins_package_are_not_taken_for_its_code():
    assert [reused("code/my_defense/runs") for _ in range(2)] == [0, 5]


def test_a_result_of_unknown_code_and_data_is_computed_again(folder):
    assert reused() == 0
    path = min((folder / "out/cells").iterdir())
    saved = read_file(path, "bench cell", 1)
    del saved["inputs"]
    write_file(path, "bench cell", 1, saved)
    assert reused() == 4
