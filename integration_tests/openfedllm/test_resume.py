import json

import pytest
from torch.testing import assert_close

from fedsafe_plugins import ConfigError, PluginError


def crash_in_round_3(record):
    if record["round"] == 3:
        raise RuntimeError("crash")


def logged(folder):
    return list(map(json.loads, (folder / "rounds.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("algorithm", ["fedavg", "fedavgm", "fedadam", "scaffold"])
def test_a_resumed_run_equals_an_unbroken_one(run, algorithm, tmp_path):
    config = {"defenses": "centered-clip", "output_dir": tmp_path / "audit", "resume": True}
    flags = {"fed_alg": algorithm, "num_rounds": 4, "max_steps": 1}
    with pytest.raises(PluginError, match="crash"):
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


def test_a_drill_is_caught(run, tmp_path):
    drill = {"attack": "ipma", "clients": [1]}
    run({"drill": drill, "output_dir": tmp_path}, num_clients=5, sample_clients=5, num_rounds=1)
    [round] = logged(tmp_path)
    assert [(i, v.get("drilled")) for i, v in round["verdicts"].items() if v["flagged"]] == [
        ("1", True)
    ]
