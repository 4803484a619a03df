"""Installing, undoing, and what is refused before round 1."""

import fedml
import pytest
from fedml.simulation import SimulatorSingleProcess
from torch.testing import assert_close

import fedsafe_fedml
from fedml_runs import Job
from fedml_tasks import Digits, OneValue
from fedsafe_fedml import wire
from fedsafe_plugins import MAX_EVIDENCE_BYTES, ConfigError, FedSafeError, Guard, unpack_evidence


def result(run, *config, **settings):
    return run("sp", OneValue(), *config, settings=settings)["weight"].item()


def test_uninstall_puts_fedml_back(run):
    constructors = fedml.FedMLRunner.__init__, SimulatorSingleProcess.__init__
    installation = fedsafe_fedml.install("median")
    assert result(run) == 4
    installation.uninstall()
    assert result(run) == pytest.approx(22.8)
    assert (fedml.FedMLRunner.__init__, SimulatorSingleProcess.__init__) == constructors


def test_each_runner_of_a_sweep_gets_a_fresh_guard(run):
    with fedsafe_fedml.install() as installation:
        assert result(run, fedsafe="median") == 4
        first = installation.guard
        assert result(run, fedsafe={"defenses": [{"name": "krum", "malicious": 1}]}) == 2
        assert installation.guard is not first


def test_a_given_guard_is_the_one_that_judges(run, caplog):
    guard = Guard.from_config("median")
    assert result(run, guard, fedsafe="krum") == 4
    assert "replaces the fedsafe key" in caplog.text
    guard.finish()


def test_a_config_at_the_wrong_level_of_the_yaml_is_refused(run):
    with pytest.raises(ConfigError, match="one level down"):
        result(run, None, defenses=["median"])


def test_a_block_that_trains_nothing_is_an_error():
    with pytest.raises(FedSafeError, match="no round guarded"), fedsafe_fedml.install("median"):
        pass


def test_another_version_of_fedml_is_refused(monkeypatch):
    monkeypatch.setattr("fedsafe_plugins.hosting.versions.version", lambda package: "0.8.30")
    with pytest.raises(ConfigError, match=r"tested with fedml 0\.9\.6, and this is 0\.8\.30"):
        fedsafe_fedml.install("median")


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("sp", {"federated_optimizer": "SCAFFOLD"}, "SCAFFOLD.*FedAvg, FedProx, FedOpt"),
        ("sp", {"backend": "NCCL"}, "NCCL.*simulation with sp, simulation with MPI"),
        ("sp", {"training_type": "cross_device"}, "cross_device.*cross_silo with GRPC"),
        ("sp", {"ml_engine": "tf"}, "ml_engine: tf.*torch"),
        ("lone-server", {"federated_optimizer": "LSA"}, "secure aggregation hides"),
        ("lone-server", {"federated_optimizer": "SA", "role": "client"}, "secure aggregation"),
        ("lone-server", {"enable_fhe": True}, "homomorphic"),
        ("lone-server", {"enable_contribution": True}, "enable_contribution"),
        ("lone-server", {"scenario": "hierarchical"}, "hierarchical.*horizontal"),
        ("lone-server", {"client_num_per_round": 2}, "needs 3 replies.*has 2"),
    ],
)
def test_unsupported_setups_are_refused(run, kind, settings, message):
    with pytest.raises(ConfigError, match=message):
        run(kind, OneValue(), "median", settings)


@pytest.mark.parametrize(
    ("kind", "defense", "settings"),
    [
        ("sp", "median", {"federated_optimizer": "SCAFFOLD", "initialize_all_clients": True}),
        ("sp", "bulyan", {}),
        ("silo", "median", {"enable_defense": True, "defense_type": "wise_median"}),
    ],
)
def test_monitor_mode_runs_what_would_be_refused(run, kind, defense, settings):
    settings = {"server_lr": 1.0, **settings}
    task = Digits() if "federated_optimizer" in settings else OneValue()
    watched = run(kind, task, {"defenses": defense, "mode": "monitor"}, settings)
    assert_close(watched, run(kind, task, settings=settings), rtol=0, atol=0)


def test_an_algorithm_flow_is_refused():
    with pytest.raises(ConfigError, match="algorithm_flow"), fedsafe_fedml.install("median"):
        fedml.FedMLRunner(Job("sp", OneValue()).arguments(), "cpu", [], None, algorithm_flow=1)


def test_parameters_that_are_no_state_dict_are_refused(run):
    patches = {"fedml_tasks.Aggregator.get_model_params": lambda self: [1.0]}
    with pytest.raises(ConfigError, match="get_model_params must return torch tensors"):
        run("lone-server", OneValue(), "median", patches=patches)


def test_evidence_past_the_limit_is_refused_unread():
    with pytest.raises(FedSafeError, match="bytes or fewer"):
        unpack_evidence(wire.decode("A" * 4 * MAX_EVIDENCE_BYTES))
