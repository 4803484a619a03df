"""LoRA-Probe on bare state dicts, and the sketches that keep features and evidence small."""

import subprocess
import sys

import pytest
import torch
from safetensors import safe_open

from fedsafe_plugins import ConfigError, FedSafeError
from fedsafe_plugins.defenses.safe_fedllm import LoraProbe
from fedsafe_plugins.defenses.safe_fedllm.features import MAX_FEATURES, sketch
from fedsafe_plugins.storage.codec import write_file


def adapter(seed, shift=0.0, width=32, layers=(0, 1)):
    """Noise, with `shift` added to the B matrices of some layers."""
    generator = torch.Generator().manual_seed(seed)
    return {
        f"layers.{layer}.q.lora_{factor}.weight": torch.randn(shape, generator=generator)
        + shift * (factor == "B" and layer in layers)
        for layer in range(2)
        for factor, shape in (("A", (4, 8)), ("B", (width, 4)))
    }


def fit(count=24, layers=None, **options):
    labels = [index % 2 for index in range(count)]
    changes = (adapter(seed, label - 0.5, **options) for seed, label in enumerate(labels))
    return LoraProbe.fit(adapter(99, **options), changes, labels, layers=layers)


def test_it_is_the_regression_on_unit_vectors():
    from sklearn.linear_model import LogisticRegression

    def row(change):
        vector = torch.cat([value.ravel() for key, value in change.items() if "lora_B" in key])
        return (vector / vector.norm()).double().numpy()

    labels = [index % 2 for index in range(24)]
    reference = LogisticRegression(alpha=1e-4, tol=1e-10, max_iter=5000)
    reference.fit([row(adapter(seed, y - 0.5)) for seed, y in enumerate(labels)], labels)
    probe = fit()
    for shift in (-0.1, 0.0, 0.1):
        expected = reference.predict_proba([row(adapter(50, shift))])[0, 1]
        assert probe.score(adapter(50, shift)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("width", [32, MAX_FEATURES // 4])
def test_a_few_changes_are_enough_to_pass_the_threshold(width):
    probe = fit(count=6, width=width)
    assert len(probe.weights) == min(8 * width, MAX_FEATURES)
    assert probe.score(adapter(50, 0.5, width)) > 0.8
    assert probe.score(adapter(51, -0.5, width)) < 0.2


def test_only_the_papers_probe_misses_an_attack_that_spares_the_first_layer():
    attack = adapter(50, 1.0, layers=[1])
    attack["layers.0.q.lora_B.weight"] = adapter(51, -0.5)["layers.0.q.lora_B.weight"] / 4
    assert fit().score(attack) > 0.8
    first = fit(layers=[0])
    assert first.score(attack) < 0.2
    assert first.uninspected(attack) == ["layers.1.q.lora_B.weight"]


def test_a_saved_probe_is_safetensors_and_scores_the_same(tmp_path):
    probe, path = fit(), tmp_path / "probe.safetensors"
    probe.save(path)
    with safe_open(path, "pt") as file:
        assert file.keys()
    assert LoraProbe.load(path).score(adapter(7, 0.1)) == probe.score(adapter(7, 0.1))


def test_a_damaged_file_is_refused(tmp_path):
    path = tmp_path / "probe"
    fit().save(path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(FedSafeError, match="damaged"):
        LoraProbe.load(path)
    write_file(path, "LoRA probe", 1, {**vars(fit()), "weights": torch.full((256,), torch.nan)})
    with pytest.raises(FedSafeError, match="damaged"):
        LoraProbe.load(path)


@pytest.mark.parametrize(
    ("changes", "labels", "options", "message"),
    [
        ([adapter(0), adapter(1)], [1, 1], {}, "both kinds"),
        ([adapter(0), adapter(1)], ["good", "bad"], {}, "both kinds"),
        ([adapter(0), adapter(1)], [0, 1, 1], {}, "2 changes and 3 labels"),
        ([adapter(0), adapter(1, torch.nan)], [0, 1], {}, "Change 1 holds NaN"),
        ([adapter(0), adapter(1, width=5)], [0, 1], {}, "another model or LoRA rank"),
        ([adapter(0), adapter(1)], [0, 1], {"layers": [2]}, r"with LoRA: \[0, 1\]"),
        ([{k: v * 0 for k, v in adapter(0).items()}] * 2, [0, 1], {}, "nothing to learn"),
    ],
)
def test_bad_training_data_is_refused(changes, labels, options, message):
    with pytest.raises(ConfigError, match=message):
        LoraProbe.fit(adapter(9), changes, labels, **options)


def test_a_sketch_keeps_inner_products():
    rows = torch.randn(6, 50_001, generator=torch.Generator().manual_seed(0)) + 0.5
    rows /= rows.norm(dim=1, keepdim=True)
    short = sketch(rows, 4096)
    assert short.shape == (6, 4096)
    torch.testing.assert_close(short @ short.T, rows @ rows.T, atol=4 / 64, rtol=0)


def test_the_signs_that_stored_probes_rely_on_never_change():
    assert sketch(2.0 ** torch.arange(10), 3).tolist() == [-585, 114, 292]


def test_it_needs_neither_transformers_nor_peft(tmp_path):
    script = """
import sys
sys.modules.update(transformers=None, peft=None)
import torch
from fedsafe_plugins.defenses.safe_fedllm import LoraProbe
changes = [{"q.lora_B.weight": torch.full((2, 1), x)} for x in (-1.0, 1.0)]
LoraProbe.fit({"q.lora_B.weight": torch.zeros(2, 1)}, changes, [0, 1]).save("probe")
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    assert LoraProbe.load(tmp_path / "probe").score({"q.lora_B.weight": torch.ones(2, 1)}) > 0.8
