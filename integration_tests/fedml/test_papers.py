"""FedRACE and Safe-FedLLM from end to end, with real training and real evidence."""

import pytest
import torch

from fedml_lora import RATE, STEPS, LoraAggregator, Spoilers
from fedml_runs import client_id, flagged
from fedml_tasks import Digits, Witness
from fedsafe_plugins.defenses.safe_fedllm.fit.simulation import Federation, train_probe
from fedsafe_plugins.models.llm.training import LocalTraining
from tiny_llm import UNWANTED, WANTED, build_tiny_model


@pytest.mark.parametrize("kind", ["sp", "mpi", "silo"])
@pytest.mark.parametrize("rule", ["paper", "hardened"])
def test_fedrace_stops_label_flippers(run, kind, rule, tmp_path, logged, request):
    task = Digits((200,) * 7, poisoned=(2, 5), rounds=4)
    config = {"defenses": [{"name": "fedrace", "rule": rule}, Witness()], "output_dir": tmp_path}
    # The paper's rule votes on random subsets, and a deployment would draw a new seed each time.
    defended = task.accuracy(run(kind, task, config | {"seed": 0}))
    rounds, flippers = logged(), [client_id(kind, 2), client_id(kind, 5)]
    for verdict in rounds[-1]["verdicts"].values():
        assert "fedrace.representations" in verdict["reasons"][-1]
    if rule == "hardened":
        assert flagged(rounds[0]) == flippers
        known = "the hardened rule lets the flippers back in from the third round"
        request.applymarker(pytest.mark.xfail(strict=True, reason=known))
    assert flagged(rounds[-1]) == flippers
    assert defended > task.accuracy(run(kind, task, [])) + 0.02


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The tiny model, and a probe from other examples and another adapter seed than the run's."""
    folder = build_tiny_model(tmp_path_factory.mktemp("model"))
    probe, _ = train_probe(
        Spoilers(folder, seed=0).language_model(),
        WANTED[:100],
        UNWANTED[:100],
        LocalTraining(steps=STEPS, batch_size=1, learning_rate=RATE),
        Federation(rounds=3, clients=6, held_out=0),
    )
    probe.save(folder / "probe")
    return folder


@pytest.mark.parametrize("kind", ["mpi", "silo"])
@pytest.mark.parametrize("level", ["step", "client", "shadow"])
def test_safe_fedllm_stops_the_spoiler(run, folder, kind, level, tmp_path, logged):
    defense = {"name": "safe-fedllm", "level": level, "probe": folder / "probe"}
    config = {"defenses": [defense, Witness()], "output_dir": tmp_path}
    state = run(kind, Spoilers(folder), config, aggregator=LoraAggregator)
    assert [flagged(round) for round in logged()] == [[client_id(kind, 2)]] * 2
    for verdict in logged()[-1]["verdicts"].values():
        assert ("witness: safe-fedllm.steps" in verdict["reasons"]) == (level != "client")
    assert all(torch.any(tensor) for key, tensor in state.items() if "lora_B" in key)
