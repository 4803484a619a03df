"""Every supported backend and optimiser: neutral settings change nothing, active ones do."""

import copy
import math

import pytest
import torch
from fedml.ml.trainer.my_model_trainer_classification import ModelTrainerCLS
from torch.testing import assert_close

from fedml_runs import client_id, flagged
from fedml_tasks import NOBODY, Digits, OneValue
from fedsafe_plugins import FedSafeError

KINDS = ["sp", "mpi", "silo"]
SETUPS = [
    *((kind, optimizer) for kind in KINDS[:2] for optimizer in ("FedAvg", "FedProx", "FedOpt")),
    ("silo", "FedAvg"),
]
UNALIASED = {
    f"{trainer}.get_model_params": lambda self: copy.deepcopy(self.model.state_dict())
    for trainer in (
        f"{ModelTrainerCLS.__module__}.ModelTrainerCLS",
        "fedml.ml.trainer.fedprox_trainer.FedProxModelTrainer",
    )
}


@pytest.mark.parametrize(("kind", "optimizer"), SETUPS)
def test_screening_alone_equals_the_plain_run(run, kind, optimizer):
    settings = {"federated_optimizer": optimizer}
    # A plain single-process run starts clients from each other's results, which the guard ends.
    plain = run(kind, Digits(), settings=settings, patches=UNALIASED if kind == "sp" else {})
    assert_close(run(kind, Digits(), [], settings), plain)


@pytest.mark.parametrize(("kind", "optimizer"), SETUPS)
def test_an_excluded_client_leaves_no_trace(run, kind, optimizer, tmp_path, logged):
    settings = {"federated_optimizer": optimizer}
    config = {"defenses": [{"name": "multi-krum", "malicious": 1}], "output_dir": tmp_path}
    state = run(kind, Digits((120,) * 5, poisoned=(0,)), config, settings)
    assert [flagged(round) for round in logged()] == [[client_id(kind, 0)]] * 3
    assert [round["round"] for round in logged()] == [1, 2, 3]
    without_it = run(kind, Digits((0, 120, 120, 120, 120)), [], settings)
    assert_close(state, without_it, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "optimizer"), SETUPS)
def test_monitor_mode_judges_and_changes_no_bit(run, kind, optimizer, tmp_path, logged):
    settings = {"federated_optimizer": optimizer}
    task = Digits((120,) * 5, poisoned=(1,), shuffle=True, batch_norm=True)
    defenses = ["fedrace", {"name": "multi-krum", "malicious": 1}]
    config = {"defenses": defenses, "mode": "monitor", "output_dir": tmp_path}
    plain = run(kind, task, settings=settings)
    assert_close(run(kind, task, config, settings), plain, rtol=0, atol=0)
    statuses = {verdict["status"] for r in logged() for verdict in r["verdicts"].values()}
    assert statuses - {"watched"} == {"judged"}
    assert client_id(kind, 1) in flagged(logged()[-1])


def test_monitor_mode_blames_nobody_for_the_simulators_aliasing(run, tmp_path, logged):
    config = {"defenses": [{"name": "multi-krum", "malicious": 1}], "mode": "monitor"}
    task, settings = Digits((120,) * 5, poisoned=(1,)), {"federated_optimizer": "FedOpt"}
    run("sp", task, {**config, "output_dir": tmp_path}, settings)
    assert [flagged(round) for round in logged()] == [["1"]] * 3


def test_all_backends_end_in_the_same_model(run):
    task = Digits(poisoned=(1,), batch_norm=True)
    first, *others = (run(kind, task, "norm-clip,median") for kind in KINDS)
    assert first["1.num_batches_tracked"] == 3 * 2 * 7
    for other in others:
        assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ([], 22.8),
        ("median", 4),
        ([{"name": "krum", "malicious": 1}], 2),
        ([{"name": "multi-krum", "malicious": 1}], 3.5),
        ([{"name": "trimmed-mean", "trim": 0.2}], 13 / 3),
    ],
)
def test_hand_checked_rules(run, kind, config, expected):
    assert run(kind, OneValue(), config)["weight"].item() == pytest.approx(expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (math.nan, "NaN"),
        (None, "missing ['weight']"),
        ([1, 2], "missing ['weight']"),
        (torch.nn.Linear(2, 1, bias=False).state_dict(), "shape"),
        (torch.nn.Linear(1, 1).state_dict(), "unexpected ['bias']"),
    ],
    ids=["nan", "none", "list", "shape", "key"],
)
def test_a_bad_reply_costs_only_its_sender(run, kind, bad, reason, tmp_path, logged):
    state = run(kind, OneValue(((bad, 1, 2, 4, 7),)), {"defenses": [], "output_dir": tmp_path})
    assert state["weight"].item() == 3.5
    verdict = logged()[0]["verdicts"][client_id(kind, 0)]
    assert verdict["status"] == "rejected"
    assert kind == "sp" or reason in verdict["reasons"][0]


@pytest.mark.parametrize(("kind", "optimizer"), SETUPS)
def test_a_skipped_round_moves_nothing(run, kind, optimizer, tmp_path, logged):
    settings = {"federated_optimizer": optimizer}
    if kind == "sp":
        settings["server_optimizer"] = "adam"
    first, last = (1, 2, 4, 7, 11), (3,) * 5
    config = {"defenses": [], "output_dir": tmp_path}
    skipping = run(kind, OneValue((first, NOBODY, last), rounds=3), config, settings)
    assert [round["skipped"] for round in logged()] == [False, True, False]
    assert_close(skipping, run(kind, OneValue((first, last)), [], settings), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["sp", "mpi"])
def test_sampled_clients_keep_their_own_ids(run, kind, tmp_path, logged):
    task = OneValue(((1, 1, 1, math.nan, 1, 1, 1),), counts=(10,) * 7, rounds=5)
    run(kind, task, {"defenses": [], "output_dir": tmp_path}, {"client_num_per_round": 4})
    assert len({tuple(round["verdicts"]) for round in logged()}) > 1
    assert {id_ for round in logged() for id_ in flagged(round)} == {"3"}


def test_a_run_that_never_got_anywhere_is_an_error(run):
    with pytest.raises(FedSafeError, match="All 2 rounds were skipped"):
        run("sp", OneValue((NOBODY,)), [])
