from dataclasses import replace

import pytest
from torch.testing import assert_close

from fedml_runs import client_id, flagged
from fedml_tasks import Digits, OneValue
from fedsafe_plugins import ConfigError
from released import written_by_release

TASK = Digits(poisoned=(4,), rounds=4)


@pytest.mark.parametrize(
    ("kind", "optimizer", "done"),
    [
        ("sp", "FedAvg", 2),
        ("sp", "FedOpt", 2),
        ("sp", "FedProx", 4),
        ("mpi", "FedOpt", 2),
        ("mpi", "FedAvg", 3),
        ("mpi", "FedProx", 4),
        ("silo", "FedAvg", 2),
        ("silo", "FedAvg", 4),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(run, kind, optimizer, done, tmp_path, logged):
    settings = {"federated_optimizer": optimizer}
    config = {"defenses": "foolsgold", "output_dir": tmp_path, "resume": True}
    run(kind, replace(TASK, rounds=done), config, settings)
    resumed = run(kind, TASK, config, settings)
    assert_close(resumed, run(kind, TASK, "foolsgold", settings), rtol=0, atol=0)
    assert [round["round"] for round in logged()] == [1, 2, 3, 4]


def test_history_is_not_attached_to_other_clients(run, tmp_path):
    config = {"output_dir": tmp_path, "resume": True}
    run("sp", Digits(rounds=1), config)
    with pytest.raises(ConfigError, match=r"saved with client_.* = .*5"):
        run("sp", Digits(counts=(100,) * 6), config)


@pytest.mark.parametrize("kind", ["sp", "mpi"])
def test_a_drill_runs_in_a_simulation(run, kind, tmp_path, logged):
    drill = {"attack": "ipma", "clients": [client_id(kind, 2)]}
    run(kind, Digits(), {"drill": drill, "output_dir": tmp_path})
    assert [flagged(round) for round in logged()] == [["2"]] * 3


def test_a_drill_is_refused_across_silos(run):
    with pytest.raises(ConfigError, match="real clients"):
        run("lone-server", OneValue(), {"drill": "ipma"})


def test_a_run_that_the_first_release_saved_goes_on(run, tmp_path):
    def train(folder, rounds):
        config = {"defenses": "centered-clip", "output_dir": folder, "resume": True}
        settings = {"federated_optimizer": "FedOpt", "server_optimizer": "adam"}
        return run("sp", OneValue(rounds=rounds), config, settings)

    folder = written_by_release("fedml-sp", tmp_path, lambda new: train(new, 2))
    assert_close(train(folder, 4), train(tmp_path / "unbroken", 4))
