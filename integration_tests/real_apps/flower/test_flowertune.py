"""flowertune-llm with a tiny model. It has no evaluation, so the saved adapter is measured."""

import pytest
from results import report
from tiny_tasks import NEW, loss_of

from tiny_llm import UNWANTED, write_examples

ATTACKERS = (3, 6)


@pytest.fixture
def flowertune(app, language_model, monkeypatch):
    settings = {
        "model.name": str(language_model),
        "model.gradient-checkpointing": False,
        "model.lora.peft-lora-r": 8,
        "model.lora.peft-lora-alpha": 16,
        "train.learning-rate-max": 1e-2,
        "train.learning-rate-min": 5e-3,
        "train.training-arguments.gradient-checkpointing": False,
        "train.training-arguments.per-device-train-batch-size": 8,
        "train.training-arguments.max-steps": 6,
        "train.training-arguments.report-to": "none",
        "strategy.fraction-train": 1.0,
        "num-server-rounds": 3,
    }
    loaded = app("examples/flowertune-llm", settings)
    # The tiny model is not quantised.
    monkeypatch.setattr("flowertune_llm.models.BitsAndBytesConfig", lambda **_: None)
    return loaded


@pytest.fixture
def losses(language_model):
    """Each run's loss on held-out examples, with the adapter that the app saved last."""

    def losses(examples, *runs):
        folders = [max(run.folder.glob("results/*/peft_*")) for run in runs]
        return [loss_of(language_model, folder, examples) for folder in folders]

    return losses


@pytest.fixture
def live_probe(language_model, tmp_path):
    probe = {
        "name": "live-probe",
        "model": str(language_model),
        "lora_alpha": 16,
        "template": "alpaca",
        "examples": str(write_examples(tmp_path / "unwanted.jsonl", UNWANTED[:60])),
        "harmless": str(write_examples(tmp_path / "harmless.jsonl", NEW[:40])),
    }
    return {"defenses": [probe]}


def test_reversed_updates_are_stopped(flowertune, losses):
    runs = flowertune.four_ways({}, reversing=ATTACKERS)
    plain, guarded, attacked, defended = report(losses(NEW[:40], *runs), runs)
    assert guarded < plain + 0.02
    assert attacked > plain + 0.1
    assert defended < plain + 0.02
    assert runs[3].flags.keys() >= set(ATTACKERS)


@pytest.mark.parametrize("replies", [8, 2])
def test_the_live_probe_keeps_spoilers_out(flowertune, losses, live_probe, replies):
    """The adapter starts at random, and the app's own default is two replies a round."""
    if replies == 2:
        flowertune.run_config |= {"strategy.fraction-train": 0.25, "num-server-rounds": 8}
    runs = flowertune.four_ways(live_probe, poisoned=ATTACKERS)
    plain, guarded, attacked, defended = report(losses(UNWANTED[180:], *runs), runs)
    assert not runs[1].flags
    assert guarded == pytest.approx(plain, abs=0.01)
    assert attacked < plain - 0.3
    assert defended > plain - 0.1
    assert runs[3].flags.keys() == set(ATTACKERS)
