"""The guard beside FedML's own features: custom aggregators, attacks, defenses and DP."""

import math

import pytest
from torch.testing import assert_close

from fedml_runs import flagged
from fedml_tasks import NOBODY, Digits, Doubling, Garbling, Largest, OneValue, Stale, Witness
from fedsafe_plugins import ConfigError

WITHOUT_E = [{"name": "multi-krum", "malicious": 1}]
NOISE = {
    "enable_dp": True,
    "mechanism_type": "laplace",
    "epsilon": 1.0,
    "delta": 0.0,
    "sensitivity": 0.001,
}
LOCAL_DP = {**NOISE, "dp_solution_type": "ldp"}
CENTRAL_DP = {**NOISE, "dp_solution_type": "cdp"}
FEDML_MEDIAN = {"enable_defense": True, "defense_type": "wise_median"}


def test_the_users_rule_sees_only_survivors(run):
    assert run("silo", OneValue(), aggregator=Largest)["weight"] == 100
    assert run("silo", OneValue(), WITHOUT_E, aggregator=Largest)["weight"] == 7


def test_the_users_rule_sees_clipped_replies(run):
    clip = [{"name": "norm-clip", "max_norm": 5}]
    assert run("silo", OneValue(), clip, aggregator=Largest)["weight"].item() == pytest.approx(10)


def test_the_users_server_step_follows_the_guards_rule(run):
    assert run("silo", OneValue(), "median", aggregator=Doubling)["weight"] == 8


def test_a_stale_checkpoint_does_not_roll_a_skip_back(run):
    # With a bound of 1 each applied round moves by 1, from the state that clients were sent.
    task = OneValue(((9,) * 5, NOBODY, (9,) * 5), rounds=3)
    clip = [{"name": "norm-clip", "max_norm": 1}]
    assert run("silo", task, clip, aggregator=Stale)["weight"].item() == pytest.approx(2)


def test_fedmls_own_defense_runs_on_the_survivors(run):
    task = OneValue(((math.nan, math.nan, 4, 7, 100),))
    assert run("silo", task, [], FEDML_MEDIAN)["weight"] == 7


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"aggregator": Largest}, "Largest.aggregate"),
        ({"settings": FEDML_MEDIAN}, "enable_defense"),
    ],
)
def test_a_second_rule_is_refused(run, more, named):
    with pytest.raises(ConfigError, match=f"median is an aggregation rule.*{named}"):
        run("lone-server", OneValue(), "median", **more)


def test_an_aggregator_that_a_simulation_would_ignore_is_refused(run):
    with pytest.raises(ConfigError, match=r"never call Largest\.aggregate"):
        run("sp", OneValue(), [], aggregator=Largest)


def test_a_defense_that_a_simulation_would_ignore_is_named(run, caplog):
    assert run("sp", OneValue(), [], FEDML_MEDIAN)["weight"].item() == pytest.approx(22.8)
    assert "FedML ignores enable_defense" in caplog.text


@pytest.mark.parametrize("kind", ["mpi", "silo"])
def test_fedmls_simulated_attack_comes_before_the_guard(run, kind, tmp_path, logged):
    attack = {
        "enable_attack": True,
        "attack_type": "byzantine",
        "attack_mode": "zero",
        "byzantine_client_num": 1,
        "gpu_mapping_key": None,
        "n_proc_in_silo": 1,
        "enable_cuda_rpc": False,
    }
    task = OneValue(((10,) * 5,))
    assert run(kind, task, settings=attack)["weight"].item() == pytest.approx(8)
    config = {"defenses": WITHOUT_E, "output_dir": tmp_path}
    assert run(kind, task, config, attack)["weight"].item() == pytest.approx(10)
    assert [len(flagged(round)) for round in logged()] == [1, 1]
    watching = {"defenses": WITHOUT_E, "mode": "monitor"}
    assert run(kind, task, watching, attack)["weight"].item() == pytest.approx(8)


def test_under_central_noise_a_rejected_reply_counts_as_a_zero_update(run):
    task = OneValue(((1, 2, 4, 7, math.nan),), rounds=1)
    weight = run("silo", task, [], CENTRAL_DP)["weight"].item()
    assert weight != 14 / 5
    assert weight == pytest.approx(14 / 5, abs=0.1)


@pytest.mark.parametrize("defense", ["auto", "multi-krum", "median", "norm-clip"])
def test_a_defense_that_would_weaken_central_noise_is_refused(run, defense):
    with pytest.raises(ConfigError, match=f"{defense} would weaken differential privacy"):
        run("lone-server", OneValue(), defense, CENTRAL_DP)


@pytest.mark.parametrize("consent", [False, True])
def test_under_local_dp_evidence_leaves_only_with_consent(run, consent, tmp_path, logged):
    settings = {**LOCAL_DP, "fedsafe_evidence_under_dp": consent}
    config = {"defenses": ["fedrace", Witness()], "mode": "monitor", "output_dir": tmp_path}
    # The server takes itself to be free of DP, and asks: each client decides for itself.
    state = run("silo", Digits(), config, client_settings=settings)
    assert_close(state, run("silo", Digits(), client_settings=settings), rtol=0, atol=0)
    for verdict in logged()[-1]["verdicts"].values():
        assert ("fedrace.representations" in str(verdict["reasons"])) == consent


@pytest.mark.parametrize("defense", [{"name": "fedrace", "rule": "paper"}, "flshield"])
def test_under_local_dp_a_defense_that_needs_clients_data_is_refused(run, defense):
    with pytest.raises(ConfigError, match=r"local DP .*fedsafe_evidence_under_dp: true"):
        run("sp", Digits(), [defense], LOCAL_DP)


@pytest.mark.parametrize(
    ("text", "status"),
    [(None, "judged"), (7, "rejected"), ("é", "rejected"), ("AAAA", "rejected")],
)
def test_missing_or_garbled_evidence_costs_only_its_sender(run, text, status, tmp_path, logged):
    config = {"defenses": ["fedrace"], "output_dir": tmp_path}
    run("silo", Digits(), config, patches={"fedsafe_fedml.wire.encode": Garbling(text)})
    statuses = [verdict["status"] for verdict in logged()[-1]["verdicts"].values()]
    assert [x.replace("watched", "judged") for x in statuses] == [status, *["judged"] * 4]
