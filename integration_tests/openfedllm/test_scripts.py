"""The unchanged scripts, with real training."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from torch.testing import assert_close

from fedsafe_plugins import ConfigError, FedSafeError, Plugin, hookimpl
from openfedllm_rounds import ALGORITHMS, Given

both_scripts = pytest.mark.parametrize("script", ["main_sft.py", "main_dpo.py"])


def distance(one, other):
    return max((one[key] - other[key]).abs().max().item() for key in one)


def checkpoints(run):
    return sorted(path.name for path in Path(run.script_args.output_dir).glob("checkpoint-*"))


@both_scripts
@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name != "fedadagrad"])
def test_neutral_settings_equal_the_plain_run_and_active_ones_change_it(run, script, algorithm):
    def train(config):
        return run(config, script, fed_alg=algorithm).global_dict

    plain = train(None)
    assert all(tensor.any() for tensor in plain.values())
    assert distance(train({"defenses": ["median"], "mode": "monitor"}), plain) == 0
    assert distance(train([]), plain) < 1e-5
    assert distance(train(Given(weights={0: 0})), plain) > 1e-4


@both_scripts
def test_fedadagrad_trains_though_the_toolkit_misspells_it(run, script):
    with pytest.raises(ValueError, match="Unsupported"):
        run(None, script, fed_alg="fedadagrad")
    guarded = run(Given(weights={0: 0, 1: 0}), script, fed_alg="fedadagrad", num_rounds=1)
    for key, step in guarded.local_dict_list[3].items():
        if "lora_B" in key:
            assert_close(guarded.global_dict[key], 1e-3 * step / ((step**2 + 1e-6).sqrt() + 1e-3))


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ([], {"fed_alg": "fedadgrad"}, "--fed_alg fedadgrad can't be guarded"),
        ([], {"fed_alg": "local12"}, "--fed_alg local12 can't be guarded"),
        ("median", {"fed_alg": "local1"}, "needs 3 replies a round, and OpenFedLLM has 1"),
        ("median", {"sample_clients": 2}, "needs 3 replies a round, and OpenFedLLM has 2"),
        ("fedrace", {}, "fedrace: .*no linear layer"),
        ("flshield", {}, "flshield needs a second exchange"),
    ],
)
def test_a_wrong_set_up_is_refused_before_any_training(run, monkeypatch, config, flags, message):
    monkeypatch.setattr("transformers.Trainer.train", lambda *_: pytest.fail("it trained"))
    with pytest.raises(ConfigError, match=message):
        run(config, **flags)


def test_a_lone_client_is_applied_or_skipped(run):
    one_round = run(None, fed_alg="local1", num_rounds=1).global_dict
    assert_close(run(Given(skip=[2]), fed_alg="local1").global_dict, one_round)


@pytest.mark.parametrize(
    "config",
    [
        [],
        Given(weights={0: 0, 1: 0.6}, skip=[2]),
        [{"name": "norm-clip", "max_norm": 1e-3}],
        "median",
    ],
    ids=["screening", "weights and a skip", "clipping", "rule"],
)
def test_scaffolds_shared_variate_stays_the_mean_of_the_clients(run, config):
    end = run(config, fed_alg="scaffold", num_rounds=3)
    for key, shared in end.global_auxiliary.items():
        assert shared.any()
        assert_close(shared, torch.stack([own[key] for own in end.auxiliary_model_list]).mean(0))


@pytest.mark.parametrize("config", [Given(weights={0: 0}), "norm-clip", "median"], ids=str)
def test_a_stopped_update_does_not_come_back_through_scaffolds_variate(
    run, toolkit, monkeypatch, config
):
    factory = toolkit.get_fed_local_sft_trainer
    made = []

    def boost_first_client(*args, **kwargs):
        trainer = factory(*args, **kwargs)
        made.append(trainer)
        train = trainer.train

        def boosted():
            result = train()
            for tensor in get_peft_model_state_dict(trainer.model).values():
                tensor += 100
            return result

        trainer.train = boosted if len(made) == 1 else train
        return trainer

    boost_first_client.__wrapped__ = factory
    monkeypatch.setattr(toolkit, "get_fed_local_sft_trainer", boost_first_client)
    end = run(config, fed_alg="scaffold", num_rounds=1)
    assert min(tensor.min() for tensor in end.local_dict_list[0].values()) > 99
    # Adam moves a value by about the rate a step, so an honest variate is at most about 1.
    assert max(tensor.abs().max() for tensor in end.global_auxiliary.values()) < 1.5


def test_no_clients_own_adapter_is_saved_among_the_global_ones(run):
    plain = run(None)
    assert checkpoints(run({"defenses": [], "mode": "monitor"})) == checkpoints(plain)
    assert checkpoints(run([])) == ["checkpoint-2"]
    # Round 3 would save a client's adapter over the global one of round 2.
    later = run([], num_rounds=3, max_steps=2)
    saved = Path(later.script_args.output_dir, "checkpoint-2", "adapter_model.safetensors")
    assert distance(load_file(saved), later.local_dict_list[2]) > 1e-4


class Witness(Plugin):
    """Has each client send the weights that it began and ended with."""

    seen: list

    @hookimpl
    def initial_state(self, global_state):
        return {key: torch.full_like(tensor, 0.01) for key, tensor in global_state.items()}

    @hookimpl
    def start_run(self, host):
        self.seen.append(host)

    @hookimpl
    def instruct_clients(self):
        torch.rand(1)  # must not shift the clients' dropout
        return {}

    @staticmethod
    @hookimpl
    @contextmanager
    def record_training(training):
        def weights():
            return torch.cat(
                [t.ravel() for t in get_peft_model_state_dict(training.model).values()]
            )

        evidence = {"before": weights()}
        yield evidence
        assert training.trainer.state.global_step == 3
        evidence["after"] = weights()

    @hookimpl
    def score_clients(self, round, changes):
        start = changes.layout.flatten(round.global_state)
        for update in changes.updates:
            assert torch.equal(update.evidence["before"], start)
            assert torch.equal(update.evidence["after"], changes.layout.flatten(update.state))
        self.seen.append(start)


@pytest.fixture
def witness(monkeypatch):
    monkeypatch.setattr("fedsafe_plugins.hosting.client.load_plugin", lambda name: Witness)
    return Witness(seen=[])


@both_scripts
def test_a_defense_sets_the_start_and_gets_each_clients_own_evidence(run, witness, script):
    end = run(witness, script, fed_alg="scaffold")
    host, first, second = witness.seen
    assert (first == 0.01).all()
    assert not (second == 0.01).all()
    assert host.model is end.model
    assert host.prompt_template.startswith("Below is an instruction")
    assert "{instruction}" in host.prompt_template
    assert host.prompt_template.endswith("### Response: {response}")


def test_recording_in_monitor_mode_leaves_the_run_bit_for_bit(run, witness):
    watched = run({"defenses": [witness], "mode": "monitor"})
    assert len(witness.seen) == 3
    assert distance(watched.global_dict, run(None).global_dict) == 0


def test_evidence_that_cant_be_matched_to_clients_stops_the_run(run, witness, toolkit, monkeypatch):
    def one_shard_for_all(fed_args, script_args, dataset):
        return [dataset] * fed_args.num_clients

    monkeypatch.setattr(toolkit, "split_dataset", one_shard_for_all)
    with pytest.raises(FedSafeError, match="can't be matched"):
        run(witness)


@both_scripts
def test_fedsafe_run_defends_the_unchanged_script(command_line, script, tmp_path):
    (tmp_path / "guard.yaml").write_text("defenses: [median]\noutput_dir: audit\n")
    command = [sys.executable, "-m", "fedsafe_plugins.cli", "run", "--config", "guard.yaml"]
    subprocess.run([*command, *command_line(script)], cwd=tmp_path, check=True)
    lines = (tmp_path / "audit" / "rounds.jsonl").read_text().splitlines()
    assert [list(json.loads(line)["verdicts"]) for line in lines] == [
        ["0", "1", "3"],
        ["0", "1", "2"],
    ]
