"""`fedsafe doctor` on names, config files and FedML's YAML. Flower apps have tests of their own."""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from fedsafe_plugins import ClientUpdate, Guard
from fedsafe_plugins.cli import main
from fedsafe_plugins.doctor import packages
from fedsafe_plugins.hosting import versions

EXAMPLES = Path(__file__).parents[1] / "examples"
CLASSIFIER = {
    "body.weight": torch.ones(6, 4),
    "out.weight": torch.ones(3, 6),
    "out.bias": torch.ones(3),
}
ADAPTER = {
    "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(2, 4),
    "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight": torch.zeros(4, 2),
}
LIVE_PROBE = "{name: live-probe, examples: examples.jsonl, model: no/such-model, lora_alpha: 8}"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(CLASSIFIER, "classifier.safetensors")
    save_file(ADAPTER, "adapter.safetensors")
    records = ({"instruction": f"Name colour {i}.", "response": "In rhyme."} for i in range(12))
    Path("examples.jsonl").write_text("\n".join(map(json.dumps, records)))


@pytest.fixture
def installed(monkeypatch):
    """Versions that stand in for the real ones. None is a missing package."""
    pretended, real = {"fedml": "0.9.6", "flwr": "1.47.0", "transformers": "4.50"}, packages.version

    def version(name):
        if pretended.get(name, "") is None:
            raise packages.PackageNotFoundError(name)
        return pretended.get(name) or real(name)

    for module in (packages, versions):
        monkeypatch.setattr(module, "version", version)
    return pretended


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def doctor(*arguments, config=None):
    if config is not None:
        Path("guard.yaml").write_text(config)
        arguments = ("guard.yaml", *arguments)
    before = files()
    result = CliRunner().invoke(main, ["doctor", *map(str, arguments)], catch_exceptions=False)
    problems, warnings = (
        re.findall(rf"^{kind}: (.*)", result.output, re.MULTILINE)
        for kind in ("problem", "warning")
    )
    assert result.exit_code == bool(problems)
    assert files() == before
    return SimpleNamespace(output=result.output, problems=problems, warnings=warnings)


def assert_lines(lines, *parts):
    assert len(lines) == len(parts), lines
    assert all(part in line for part, line in zip(parts, lines, strict=True)), lines


def test_with_no_target_it_checks_the_default():
    found = doctor()
    assert "Defenses: auto; mode: enforce" in found.output
    assert (found.problems, found.warnings) == ([], [])


def test_every_problem_is_reported_at_once(installed):
    installed.update(flwr="1.9.0", numpy="1.1")
    config = """
        defenses: [medain, {name: safe-fedllm, probe: gone.safetensors},
                   {name: live-probe, examples: classifier.safetensors}]
        mode: watch
    """
    assert_lines(
        doctor("--model", "examples.jsonl", config=config).problems,
        "needs numpy>=1.23, and this is 1.1",
        "Can't read the model examples.jsonl",
        "and this is 1.9.0. Install flwr==",
        "Did you mean 'median'",
        "gone.safetensors",
        "classifier.safetensors is not UTF-8",
        "mode = 'watch'",
    )


def test_a_missing_torch_is_a_problem_and_no_crash():
    script = """
import sys
from fedsafe_plugins.cli import main
from fedsafe_plugins.doctor import packages

sys.modules["torch"], real = None, packages.version
packages.version = lambda name: real("no-such-package" if name == "torch" else name)
main(["doctor"])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert "needs torch, which is not installed" in result.stdout


def test_a_missing_extra_is_named(installed):
    installed.update(transformers=None, flwr=None)
    assert_lines(doctor(config=f"defenses: [{LIVE_PROBE}]").problems, "'fedsafe-plugins[llm]'")
    assert_lines(doctor(".").problems, "'fedsafe-plugins[flower]'")


def test_a_python_that_has_no_ray_is_named(installed, monkeypatch):
    installed.update(ray=None)
    monkeypatch.setattr(packages, "sys", SimpleNamespace(version_info=(3, 14, 0)))
    assert doctor().warnings == []
    packages.sys.version_info = (3, 15, 0)
    advice = "Ray has no build for Python 3.15 yet. Use an environment with Python 3.14."
    assert_lines(doctor().warnings, advice)
    demo = CliRunner().invoke(main, ["demo"])
    assert demo.exit_code == 1
    assert advice in demo.output
    installed.update(ray="9.0")
    assert doctor().warnings == []


def test_replies_a_round():
    config = "defenses: [{name: krum, malicious: 2}]"
    assert_lines(doctor(config=config).warnings, "fewer than 7 clients")
    assert_lines(doctor("--clients", 6, config=config).problems, "krum needs 7 replies a round")
    assert not doctor("--clients", 7, config=config).problems
    assert_lines(doctor("--clients", 2).warnings, "too few for a majority")


def test_what_leaves_a_run_undefended_is_pointed_out():
    found = doctor(config="{defenses: [], mode: monitor, drill: sign-flip}")
    assert_lines(found.warnings, "mode: monitor", "No defense", "A drill is on")
    assert not found.problems


def test_each_defense_is_tried_on_the_model(installed):
    config = f"{{defenses: [fedrace, {LIVE_PROBE}], output_dir: runs}}"
    found = doctor("--model", "classifier.safetensors", config=config)
    assert "'out'" in found.output
    assert_lines(found.problems, "live-probe: ")
    assert_lines(doctor("--model", "adapter.safetensors", config=config).problems, "fedrace: ")


def test_patterns_and_the_starting_model_are_checked():
    config = "{start_from: classifier.safetensors, exclude: bdy}"
    assert_lines(doctor(config=config).problems, "Unknown tensor 'bdy'")
    assert_lines(doctor(config="start_from: gone.safetensors").problems, "Can't read the model")


def test_output_dir_is_checked_as_a_start_would_check_it():
    guard = Guard.from_config({"defenses": "median", "output_dir": "runs"})
    guard.run_round(CLASSIFIER, [ClientUpdate(str(i), CLASSIFIER, 1) for i in range(3)])
    guard.finish()
    assert_lines(doctor(config="{defenses: median, output_dir: runs}").problems, "another run's")
    assert not doctor(config="{defenses: median, output_dir: runs, resume: true}").problems
    assert_lines(doctor(config="{output_dir: runs, resume: true}").problems, "was saved with")
    assert_lines(doctor(config="output_dir: examples.jsonl/runs").problems, "Can't write")


def test_a_disk_that_is_nearly_full(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=5_000_000))
    assert_lines(doctor(config="output_dir: runs/today").problems, "has 5 MB free")


def test_a_folder_with_a_defenses_name_is_no_app():
    Path("median").mkdir()
    assert "Defenses: median" in doctor("median").output


def test_text_from_a_file_cannot_steer_the_terminal():
    assert "\\u{1b}[2J" in doctor(config='output_dir: "a\\e[2J"').output


def test_fedmls_yaml(installed):
    found = doctor(EXAMPLES / "fedml-simulation/fedml_config.yaml")
    assert "Defenses: fedrace" in found.output
    assert_lines(found.warnings, "only if it is started with `fedsafe run")
    assert not found.problems
    config = """
        common_args: {training_type: cross_silo}
        comm_args: {backend: GRPC}
        train_args: {federated_optimizer: SA, client_num_per_round: 2}
        fedsafe_args: {fedsafe: {defenses: [flshield], drill: sign-flip}}
    """
    assert_lines(
        doctor(config=config).problems,
        "secure aggregation",
        "flshield needs 3 replies a round",
        "a second exchange",
        "A drill is for simulations",
    )
    assert "fedml" not in sys.modules


@pytest.mark.parametrize(
    ("section", "problem"), [("{defenses: krum}", "one level down"), ("krum", "holds no keys")]
)
def test_a_config_that_fedml_would_drop(installed, section, problem):
    config = "train_args: {federated_optimizer: FedAvg, client_num_per_round: 5}\nfedsafe_args: "
    assert_lines(doctor(config=config + section).problems, problem)
