"""A signal is one file, and has a history of its own."""

import re
import sys
from pathlib import Path

import pytest
import torch

from fedsafe_hooks import Memory
from fedsafe_plugins import ClientUpdate, ConfigError, Guard
from fedsafe_plugins.defenses.auto import signals
from fedsafe_plugins.defenses.auto.history import recall
from fedsafe_plugins.storage.codec import unpack
from released import FOLDER

MANUAL = (Path(__file__).parents[2] / "docs/fedrace.md").read_text(encoding="utf-8")
[EXAMPLE] = re.findall("<!-- signal -->\n```python\n(.*?)```", MANUAL, re.DOTALL)
CLASSIFIER = {"fc.weight": (30, 40), "fc.bias": (30,), "head.weight": (3, 30), "head.bias": (3,)}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Write `concentration.py` among the signals, or with None delete it, as if before a start."""
    monkeypatch.setattr(signals, "__path__", [*signals.__path__, str(tmp_path)])

    def write(source):
        file = tmp_path / "concentration.py"
        file.write_text(source) if source else file.unlink(missing_ok=True)
        sys.modules.pop(f"{signals.__name__}.concentration", None)
        sys.path_importer_cache.pop(str(tmp_path), None)
        signals.find_signals.cache_clear()

    yield write
    write(None)


def noisy_round(seed, spike=0.0, shapes=CLASSIFIER, state=None):
    generator = torch.Generator().manual_seed(seed)

    def draw(scale):
        return {key: scale * torch.randn(x, generator=generator) for key, x in shapes.items()}

    state = state or draw(1)
    sent = [{key: state[key] + x for key, x in draw(0.01).items()} for _ in range(8)]
    sent[0]["fc.weight"][0, 0] += spike
    return state, [ClientUpdate(str(i), trained, 1) for i, trained in enumerate(sent)]


def history(path):
    return unpack(path.read_bytes())["memories"]["auto"]["run"]["history"]


def resume(folder, spike=0.0):
    guard = Guard.from_config({"output_dir": folder, "resume": True})
    state = guard.initial_state(noisy_round(0)[0])
    outcome = guard.run_round(*noisy_round(guard.rounds + 1, spike, state=state))
    guard.finish()
    return outcome, history(folder / "state.safetensors")


def test_the_manual_lists_every_signal():
    assert sorted(re.findall(r"^\| `(\w+)` \|", MANUAL, re.MULTILINE)) == [*signals.find_signals()]


@pytest.mark.parametrize("defense", ["auto", "fedrace"])
def test_a_new_file_takes_effect(install, defense):
    assert not Guard.from_config(defense).run_round(*noisy_round(0, spike=0.2)).flagged
    install(EXAMPLE)
    outcome = Guard.from_config(defense).run_round(*noisy_round(0, spike=0.2))
    assert outcome.flagged == ["0"]
    assert "of its change into one value" in outcome.verdicts["0"].reasons[0]


def test_a_run_resumes_with_a_signal_added_and_then_removed(install, tmp_path):
    resume(tmp_path / "run")
    _, before = resume(tmp_path / "run")
    install(EXAMPLE)
    outcome, added = resume(tmp_path / "run", spike=0.2)
    assert (outcome.number, outcome.flagged) == (3, ["0"])
    assert len(added["concentration"]) == len(added["size"]) - len(before["size"]) == 7
    install(None)
    _, removed = resume(tmp_path / "run")
    assert len(removed["size"]) > len(added["size"])
    for earlier, later in [(before, added), (added, removed)]:
        kept = {name: later[name][: len(entry)] for name, entry in earlier.items()}
        torch.testing.assert_close(kept, earlier, rtol=0, atol=0, equal_nan=True)


def test_the_released_history_is_split_by_name_beside_a_new_signal(install, tmp_path):
    install(EXAMPLE)
    saved, guard = FOLDER / "0.1.0/saved/history.safetensors", Guard.from_config("auto")
    guard.load(saved)
    shapes = {"fc.weight": (8, 6), "fc.bias": (8,), "head.weight": (3, 8), "head.bias": (3,)}
    guard.run_round(*noisy_round(0, shapes=shapes))
    guard.save(tmp_path / "state")
    past = unpack(saved.read_bytes())["memories"]["auto"]["run"]["past"]
    names = "size opposition shrinkage similarity reversal class_boost class_pull deviance"
    joined = torch.cat([history(tmp_path / "state")[name] for name in names.split()], dim=2)
    torch.testing.assert_close(joined[: len(past)], past, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("groups", [1, 3, 10])
def test_the_released_history_of_a_model_with_no_last_layer_is_split_too(groups):
    past = torch.rand(5, 2, 4 * groups + 1, dtype=torch.float64)
    widths = dict.fromkeys(["size", "opposition", "shrinkage", "similarity"], groups)
    assert torch.equal(recall(Memory({"past": past}), widths | {"reversal": 1})[0], past)


def test_a_file_without_measure_is_refused_before_the_first_round(install):
    install(EXAMPLE.replace("def measure", "def compute"))
    with pytest.raises(ConfigError, match=r"concentration\.py must define `measure"):
        Guard.from_config("auto").instructions(noisy_round(0)[0])


def test_values_of_the_wrong_shape_are_refused(install):
    install(EXAMPLE.replace("[:, None]", ""))
    with pytest.raises(ConfigError, match=r"'concentration' must return values of shape"):
        Guard.from_config("auto").run_round(*noisy_round(0))


@pytest.mark.parametrize("other", [{"head.weight": (3, 30, 1)}, {"next.weight": (2, 3)}])
def test_the_history_of_another_model_is_refused(other):
    guard = Guard.from_config("auto")
    guard.run_round(*noisy_round(0, shapes=CLASSIFIER | {"fc.weight": (30, 40, 1)}))
    with pytest.raises(ConfigError, match="another model"):
        guard.run_round(*noisy_round(1, shapes=CLASSIFIER | {"fc.weight": (30, 40, 1)} | other))
