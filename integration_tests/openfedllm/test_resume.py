import json

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close

from fedsafe_openfedllm import install
from fedsafe_plugins import ConfigError
from openfedllm_rounds import ServerLoop
from released import written_by_release
from reviewers import REVIEWERS

START = {"w": torch.zeros(2)}


def crash_in_round_3(record):
    if record["round"] == 3:
        raise KeyboardInterrupt


def logged(folder):
    return list(map(json.loads, (folder / "rounds.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("algorithm", ["fedavg", "fedavgm", "fedadam", "scaffold"])
def test_a_resumed_run_equals_an_unbroken_one(run, algorithm, tmp_path):
    config = {"defenses": "centered-clip", "output_dir": tmp_path / "audit", "resume": True}
    flags = {"fed_alg": algorithm, "num_rounds": 4, "max_steps": 1}
    with pytest.raises(KeyboardInterrupt):
        run(config | {"observers": [crash_in_round_3]}, output_dir=tmp_path, **flags)
    [early] = tmp_path.rglob("checkpoint-2/adapter_model.safetensors")
    written = early.read_bytes()
    unbroken = run("centered-clip", **flags).global_dict
    for _ in range(2):
        resumed = run(config, lora_seed=1, output_dir=tmp_path, **flags)
        assert_close(resumed.global_dict, unbroken, rtol=0, atol=0)
    assert [round["round"] for round in logged(tmp_path / "audit")] == [1, 2, 3, 4]
    assert early.read_bytes() == written
    assert len(list(tmp_path.rglob("checkpoint-4"))) == 1


def test_history_is_not_attached_to_other_clients(run, tmp_path):
    config = {"output_dir": tmp_path, "resume": True}
    run(config, num_rounds=1)
    with pytest.raises(ConfigError, match="num_clients = 4"):
        run(config, num_clients=5)


def test_only_the_main_rank_writes(run, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    run({"output_dir": tmp_path / "guard"}, num_rounds=1)
    assert not (tmp_path / "guard").exists()


def test_a_drill_is_caught(run, tmp_path):
    drill = {"attack": "ipma", "clients": [1]}
    run({"drill": drill, "output_dir": tmp_path}, num_clients=5, sample_clients=5, num_rounds=1)
    [round] = logged(tmp_path)
    assert [(i, v.get("drilled")) for i, v in round["verdicts"].items() if v["flagged"]] == [
        ("1", True)
    ]


@pytest.mark.parametrize("algorithm", ["fedadam", "scaffold"])
def test_a_run_that_the_first_release_saved_goes_on(toolkit, algorithm, tmp_path):
    if algorithm == "scaffold" and not any(ServerLoop(toolkit, algorithm, START, [1]).moments):
        pytest.skip("the file holds moments, which only the stand-in makes under SCAFFOLD")

    def train(folder, rounds):
        with install({"defenses": "centered-clip", "output_dir": folder, "resume": True}):
            args = ServerLoop(toolkit, algorithm, START, [10] * 3).args
            vars(args).update(split_strategy="iid", seed=0, save_model_freq=9)
            toolkit.split_dataset(args, args, Dataset.from_dict({"row": range(9)}))
            server = ServerLoop(toolkit, algorithm, START, [10] * 3)
            for number in range(rounds):
                clients = toolkit.get_clients_this_round(args, number)
                server.deltas[:] = [{"w": torch.full((2,), i + number + 1.0)} for i in range(3)]
                server.step([{"w": server.state["w"] + d["w"]} for d in server.deltas], clients)
        return server.state, server.shared

    folder = written_by_release(f"openfedllm-{algorithm}", tmp_path, lambda new: train(new, 2))
    assert_close(train(folder, 4), train(tmp_path / "unbroken", 4))


@pytest.mark.parametrize(("name", "algorithm"), [("repair", "fedadam"), ("blame", "scaffold")])
def test_a_reviewed_run_resumes(run, name, algorithm, tmp_path):
    config = {"defenses": REVIEWERS[name], "output_dir": tmp_path, "resume": True}
    flags = {"fed_alg": algorithm, "max_steps": 1, "num_rounds": 4}
    with pytest.raises(KeyboardInterrupt):
        run(config | {"observers": [crash_in_round_3]}, **flags)
    unbroken = run(REVIEWERS[name], **flags).global_dict
    assert_close(run(config, **flags).global_dict, unbroken, rtol=0, atol=0)
