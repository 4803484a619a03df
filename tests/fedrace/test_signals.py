"""A signal is one file."""

import re
import sys
from pathlib import Path

import pytest
import torch

from fedsafe_plugins import ClientUpdate, ConfigError, Guard
from fedsafe_plugins.defenses.auto import reasons, signals
from fedsafe_plugins.defenses.auto.features import NAMES
from fedsafe_plugins.defenses.auto.network import INPUTS, load_network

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


def resume(folder, spike=0.0):
    guard = Guard.from_config({"output_dir": folder, "resume": True})
    state = guard.initial_state(noisy_round(0)[0])
    outcome = guard.run_round(*noisy_round(guard.rounds + 1, spike, state=state))
    guard.finish()
    return outcome


def test_the_manual_lists_every_signal():
    table = MANUAL.partition("| Signal |")[2].partition("\n\n")[0]
    listed = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert sorted(listed) == sorted([*signals.find_signals(), "earlier_rounds"])


def test_the_fitted_network_and_the_reasons_know_the_features_of_today():
    assert load_network("representations").columns.tolist() == list(range(len(INPUTS)))
    assert {name for name, _ in reasons._CLAUSES} <= set(NAMES)


@pytest.mark.parametrize("defense", ["auto", "fedrace"])
def test_a_new_file_takes_effect(install, defense):
    before = Guard.from_config(defense).run_round(*noisy_round(0, spike=1))
    assert "concentration" not in before.verdicts["0"].scores[defense].signals
    install(EXAMPLE)
    outcome = Guard.from_config(defense).run_round(*noisy_round(0, spike=1))
    assert outcome.flagged == ["0"]
    assert "of its change into one value" in outcome.verdicts["0"].reasons[0]


def test_a_run_resumes_with_a_signal_added_and_then_removed(install, tmp_path):
    resume(tmp_path / "run")
    install(EXAMPLE)
    added = resume(tmp_path / "run", spike=1)
    assert (added.number, added.flagged) == (2, ["0"])
    install(None)
    scores = resume(tmp_path / "run").verdicts["0"].scores["auto"].signals
    assert "concentration" not in scores
    assert scores["earlier_rounds"] == 1.5


def test_a_file_without_measure_is_refused_before_the_first_round(install):
    install(EXAMPLE.replace("def measure", "def compute"))
    with pytest.raises(ConfigError, match=r"concentration\.py must define `measure"):
        Guard.from_config("auto").instructions(noisy_round(0)[0])


def test_values_of_the_wrong_shape_are_refused(install):
    install(EXAMPLE.replace("Signal(share", "Signal(share[:, None]"))
    with pytest.raises(ConfigError, match=r"'concentration' must return one score"):
        Guard.from_config("auto").run_round(*noisy_round(0))


@pytest.mark.parametrize("other", [{"head.weight": (3, 31)}, {"next.weight": (2, 3)}])
def test_the_history_of_another_model_is_refused(other):
    guard = Guard.from_config("auto")
    guard.run_round(*noisy_round(0))
    with pytest.raises(ConfigError, match="another model"):
        guard.run_round(*noisy_round(1, shapes=CLASSIFIER | other))
