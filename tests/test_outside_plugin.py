"""The example plugin, installed with pip, is found, listed and passes its own tests."""

import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from fedsafe_plugins.cli import main
from fedsafe_plugins.loading.entry_points import installed_names
from outside_plugin import SOURCE, install_example


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return install_example(tmp_path_factory.mktemp("site"))


def plugins(*arguments, code=0):
    result = CliRunner().invoke(main, ["plugins", *arguments])
    assert result.exit_code == code, result.output
    return result.output


def test_its_own_tests_pass(target, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(target))
    subprocess.run([sys.executable, "-m", "pytest", "-q", SOURCE], check=True)


def test_the_tutorial_shows_its_real_files():
    tutorial = (SOURCE.parents[1] / "docs" / "writing-a-plugin.md").read_text(encoding="utf-8")
    files = "".join(path.read_text() for path in SOURCE.iterdir() if path.is_file())
    blocks = re.findall(r"<!-- example -->\n```\w+\n(.*?)```", tutorial, re.DOTALL)
    assert len(blocks) == 3
    assert all(block in files for block in blocks)


def test_it_is_listed_with_its_hooks_options_and_needs(target, monkeypatch):
    assert "norm-fence" not in plugins()
    monkeypatch.syspath_prepend(target)
    [entry] = json.loads(plugins("norm-fence", "--json"))
    assert (entry["package"], entry["hooks"]) == ("norm-fence", ["score_clients"])
    assert {o["name"]: o["default"] for o in entry["options"]} == {"ratio": 3, "cooldown": 2}
    assert entry["needs"]["clients"] == 3
    assert "ratio = 3.0  # the fence, in median lengths" in plugins()


def test_built_ins_are_listed_without_being_set_up():
    entries = {entry["name"]: entry for entry in json.loads(plugins("--json"))}
    assert list(entries) == installed_names()
    assert entries["flshield"]["needs"]["exchange"]
    assert entries["krum"]["paper"].startswith("Blanchard et al.")
    assert entries["safe-fedllm"]["options"][0]["required"]
    assert "Did you mean 'krum'?" in plugins("krun", code=1)


def test_a_broken_plugin_is_named_beside_the_others(tmp_path, monkeypatch):
    info = tmp_path / "broken-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fedsafe.defenses]\nbroken = no_such_module:Broken\n")
    monkeypatch.syspath_prepend(tmp_path)
    output = plugins(code=1)
    assert "can't import no_such_module:Broken" in output
    assert "median (fedsafe-plugins" in output
