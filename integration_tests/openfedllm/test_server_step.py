"""Weights, exclusion and skips take effect under every algorithm."""

import sys
from copy import deepcopy
from types import ModuleType

import pytest
import torch
from torch.testing import assert_close

from fedsafe_openfedllm import install
from fedsafe_plugins import ConfigError, FedSafeError, Plugin, hookimpl
from openfedllm_rounds import ADAPTIVE, ALGORITHMS, Given, ServerLoop
from reviewers import TWINS, Halves

START = {
    "q.lora_A.weight": torch.linspace(-1, 1, 12).view(2, 6),
    "q.lora_B.weight": torch.zeros(6, 2),
}
COUNTS = [10, 20, 15]

every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def train(toolkit, algorithm, sources=(0, 1, 2), counts=COUNTS, rounds=(0, 1, 2), spoil=None):
    """Client i sends the change numbered `sources[i]`."""
    server = ServerLoop(toolkit, algorithm, START, counts)
    for round in rounds:
        states = []
        for client, source in enumerate(sources):
            generator = torch.Generator().manual_seed(10 * round + source)
            change = {k: 0.1 * torch.randn(t.shape, generator=generator) for k, t in START.items()}
            states.append({key: server.state[key] + change[key] for key in START})
            server.deltas[client] = change
        if spoil:
            spoil(server, states)
        server.step(states)
    return server


@every_algorithm
def test_screening_alone_changes_nothing(toolkit, algorithm):
    plain = train(toolkit, algorithm)
    with install([]):
        guarded = train(toolkit, algorithm)
    assert_close((guarded.state, guarded.shared), (plain.state, plain.shared))


@every_algorithm
def test_a_client_of_three_times_the_weight_counts_as_three(toolkit, algorithm):
    tripled = train(toolkit, algorithm, sources=(0, 0, 0, 2), counts=[10, 10, 10, 15])
    with install(Given(weights={0: 0.9, 1: 0, 2: 0.3})):
        guarded = train(toolkit, algorithm)
    assert_close(guarded.state, tripled.state)
    assert not torch.allclose(
        *(s.state["q.lora_B.weight"] for s in (guarded, train(toolkit, algorithm)))
    )


@every_algorithm
@pytest.mark.parametrize("skipped", [0, 1])
def test_a_skipped_round_leaves_no_trace(toolkit, algorithm, skipped):
    shorter = train(toolkit, algorithm, rounds=[n for n in range(3) if n != skipped])
    with install(Given(skip=[skipped + 1])):
        guarded = train(toolkit, algorithm)
    for name in ("state", "shared", "moments"):
        assert_close(getattr(guarded, name), getattr(shorter, name))


def send_nan(server, states):
    states[1]["q.lora_B.weight"][0, 0] = torch.nan


@every_algorithm
def test_nan_costs_only_its_sender(toolkit, algorithm):
    without = train(toolkit, algorithm, sources=(0, 2), counts=[10, 15])
    with install([]):
        assert_close(train(toolkit, algorithm, spoil=send_nan).state, without.state)


@every_algorithm
def test_monitor_mode_is_bit_for_bit_even_with_a_bad_reply(toolkit, algorithm):
    plain = train(toolkit, algorithm, spoil=send_nan)
    with install({"defenses": [Given(weights={0: 0}, skip=[2])], "mode": "monitor"}):
        watched = train(toolkit, algorithm, spoil=send_nan)
    assert plain.state["q.lora_B.weight"].isnan().any()
    assert_close(
        (watched.state, watched.shared), (plain.state, plain.shared), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    "delta",
    [None, {}, dict.fromkeys(START, torch.zeros(1)), {k: t / 0 for k, t in START.items()}],
    ids=["none", "empty", "misshapen", "not finite"],
)
def test_a_bad_control_variate_costs_only_its_sender(toolkit, delta):
    with install(Given(weights={1: 0})):
        excluded = train(toolkit, "scaffold")
    with install([]):
        guarded = train(toolkit, "scaffold", spoil=lambda s, _: s.deltas.__setitem__(1, delta))
    assert_close((guarded.state, guarded.shared), (excluded.state, excluded.shared))


@pytest.mark.parametrize("algorithm", ADAPTIVE)
def test_the_step_in_place_spares_what_a_defense_was_shown(toolkit, algorithm):
    shown = []

    class Keeper(Plugin):
        @hookimpl
        def post_round(self, round):
            shown.append(round.global_state)

    with install(Keeper()):
        train(toolkit, algorithm)
    assert_close(shown[0], START, rtol=0, atol=0)


def test_unsampled_clients_and_the_scripts_lists_are_left_alone(toolkit):
    states = [{key: tensor + n for key, tensor in START.items()} for n in (1, torch.nan, 6)]
    before = deepcopy(states)
    with install([]):
        server = ServerLoop(toolkit, "fedavg", START, COUNTS)
        server.step(states, clients=[0, 2])
    assert_close(server.state, {key: tensor + 4 for key, tensor in START.items()})
    assert_close(states, before, equal_nan=True)
    assert server.counts == COUNTS


def test_a_run_that_guarded_or_applied_no_round_is_an_error(toolkit):
    with pytest.raises(FedSafeError, match="no round guarded"), install([]):
        pass
    with (
        pytest.raises(FedSafeError, match="All 3 rounds were skipped"),
        install(Given(skip=[1, 2, 3])),
    ):
        train(toolkit, "fedavg")


def test_names_imported_before_install_are_guarded_and_then_restored(toolkit, monkeypatch):
    script = ModuleType("script")
    monkeypatch.setitem(sys.modules, "script", script)
    exec("from federated_learning import *", vars(script))
    names = dict(vars(script)), dict(vars(toolkit))
    with install(Given(weights={1: 0})):
        guarded = train(script, "fedavg")
    assert_close(guarded.state, train(toolkit, "fedavg", sources=(0, 2), counts=[10, 15]).state)
    assert (vars(script), vars(toolkit)) == names


def test_a_package_without_a_seam_is_refused_and_left_as_it_was(toolkit, monkeypatch):
    monkeypatch.delattr(toolkit, "global_aggregate")
    before = dict(vars(toolkit))
    with pytest.raises(ConfigError, match="has no 'global_aggregate'"):
        install([])
    assert vars(toolkit) == before


@every_algorithm
@pytest.mark.parametrize("name", TWINS)
def test_a_rejected_step_leaves_no_trace_in_the_optimiser(toolkit, algorithm, name):
    servers = []
    for config in TWINS[name]:
        with install(config):
            servers.append(train(toolkit, algorithm))
    for part in ("state", "shared", "moments", "variates"):
        assert_close(*(getattr(server, part) for server in servers), rtol=0, atol=0)


@every_algorithm
def test_a_repair_follows_the_server_step(toolkit, algorithm):
    plain = train(toolkit, algorithm, rounds=[0]).state
    with install(Halves()):
        assert_close(train(toolkit, algorithm, rounds=[0]).state, {k: plain[k] / 2 for k in plain})
