import json

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from fedsafe_plugins.cli import main
from fedsafe_plugins.defenses.safe_fedllm import LoraProbe
from fedsafe_plugins.defenses.safe_fedllm.features import feature_keys
from fedsafe_plugins.models.llm.lora import by_plain_key
from fedsafe_plugins.models.llm.model import load_model
from fedsafe_plugins.models.llm.training import add_lora

peft = pytest.importorskip("peft")


def fedsafe(*arguments):
    return CliRunner().invoke(main, ["probe", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def train(tiny_model, wanted, unwanted, write_examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = "--benign", write_examples(wanted), "--malicious", write_examples(unwanted)
    small = "--rounds=2", "--clients=4", "--held-out=2", "--steps=3", "--learning-rate=3e-3"
    return lambda *more: fedsafe("train", "--model", tiny_model, *data, *small, *more)


def test_train_reports_and_inspect_repeats_it(train, tmp_path):
    result = train("--rank=4", "--target-modules=k_proj, v_proj")
    assert result.exit_code == 0
    assert "Simulated round 2 of 2" in result.output
    assert "4 updates 1.000 0.000 1.000 1.000 1.000" in " ".join(result.output.split())
    assert (tmp_path / "probe.png").read_bytes().startswith(b"\x89PNG")
    assert fedsafe("inspect", "probe.safetensors").output in result.output
    summary = json.loads(fedsafe("inspect", "--json", "probe.safetensors").output)
    assert summary["target_modules"] == ["k_proj", "v_proj"]
    assert (summary["rank"], summary["layers_read"], summary["features"]) == ([4], "all", 1024)


def test_a_saved_adapter_gives_the_config_and_the_start(train, tiny_model):
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], modules_to_save=["lm_head"])
    add_lora(load_model(tiny_model), config, seed=5).network.save_pretrained("adapter")
    start = "adapter/adapter_model.safetensors"
    result = train("--lora-config=adapter", "--start", start, "--layers=0")
    assert "lm_head.weight" in result.output
    probe, saved = LoraProbe.load("probe.safetensors"), by_plain_key(load_file(start))
    assert all(torch.equal(value, saved[key]) for key, value in probe.initial_state.items())
    assert probe.keys == feature_keys(saved, [0])
    assert "doesn't fit these LoRA settings" in train("--start", start).output
    assert "is not a probe" in train("--output", start).output


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--clients=3", "multiple of 2"),
        ("--clients=900", "too few"),
        ("--layers=7", "with LoRA: [0, 1]"),
        ("--layers=first", "--layers"),
        ("--target-modules=nothing", "doesn't fit the model"),
        ("--lora-config=.", "Can't use the LoRA config"),
        ("--plot=plot.txt", ".png"),
    ],
)
def test_bad_options_are_refused(train, tmp_path, option, message):
    result = train(option)
    assert result.exit_code != 0
    assert message in result.output
    assert not list(tmp_path.iterdir())


def test_inspect_escapes_what_a_file_says(tmp_path):
    state = {"q.lora_B.weight": torch.zeros(1, 1)}
    probe = LoraProbe(state, list(state), torch.ones(1), 0.0, about={"model": "a\x1b[2Jb"})
    probe.save(tmp_path / "probe")
    assert r"a\u{1b}[2Jb" in fedsafe("inspect", tmp_path / "probe").output
