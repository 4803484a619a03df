"""Values that are well formed, and would still break the model."""

import math

import pytest
import torch
from torch import nn

from fedsafe_plugins import ClientUpdate, ConfigError, Guard, Needs, Plugin, PluginError, hookimpl
from recorded_rounds import copy_state
from small_rounds import ZERO, five, judge, one_value


def stepped(state, step):
    return {key: x + step if x.is_floating_point() else x + 1 for key, x in state.items()}


def replies_to(state, clients, **last):
    states = [stepped(state, 0.1 + i / 1000) for i in range(clients)]
    states[-1] |= last
    return [ClientUpdate(str(i), each, 10) for i, each in enumerate(states)]


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("config", [[], "auto", "median", {"exclude": "*"}], ids=str)
def test_a_negative_variance_is_rejected(config, named):
    state = copy_state(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    state = state if named else {str(i): x for i, x in enumerate(state.values())}
    key = list(state)[5]
    config = {"exclude": [key]} if isinstance(config, dict) else config
    outcome = judge(config, replies_to(state, 16, **{key: torch.tensor([1, 1, -20.0, 1])}), state)
    assert outcome.verdicts["15"].status == "rejected"
    assert outcome.state[key].min() > 1


def numbered(*values):
    return {str(i): torch.full((4,), float(x)) for i, x in enumerate(values)}


def test_an_unnamed_variance_with_no_counter_is_repaired_and_nobody_is_blamed():
    state = numbered(1, 0, 0, 1)
    outcome = judge([], replies_to(state, 5, **{"3": torch.full((4,), -20.0)}), state)
    assert not outcome.flagged
    assert outcome.state["3"].min().item() == pytest.approx(1.101)


def test_a_vector_that_only_looks_like_a_variance_may_turn_negative():
    state = numbered(1, 0, 1e-5, 1e-5)
    replies = [ClientUpdate(id_, stepped(state, -0.1), 1) for id_ in "abc"]
    torch.testing.assert_close(judge([], replies, state).state, replies[0].state)


@pytest.mark.parametrize("clients", range(2, 17))
@pytest.mark.parametrize("start", [1.0, -1e-8])
def test_a_constant_features_variance_is_not_rounded_below_zero(start, clients):
    state = {"w": torch.ones(2), "running_var": torch.tensor([start, 1.0])}
    sent = {"w": torch.ones(2), "running_var": torch.tensor([min(start / 2, 1e-12), 1.0])}
    outcome = judge([], [ClientUpdate(str(i), sent, 1) for i in range(clients)], state)
    assert not outcome.flagged
    assert outcome.state["running_var"].min() >= 0


@pytest.mark.skipif(not hasattr(torch, "uint32"), reason="this torch has no such type")
@pytest.mark.parametrize("form", ["weights", "differences"])
def test_a_counter_may_be_unsigned(form):
    state = copy_state(nn.BatchNorm1d(2))
    replies = replies_to(state, 3, num_batches_tracked=torch.tensor(1, dtype=torch.uint32))
    outcome = judge({"defenses": [], "clients_send": form}, replies, state)
    assert (outcome.flagged, outcome.state["num_batches_tracked"]) == ([], 1)


def test_a_lone_reply_is_measured_against_the_model():
    state = {"w": torch.ones(4), "b": torch.ones(1)}
    assert judge({"exclude": "b"}, replies_to(state, 1, b=torch.tensor([1e17])), state).flagged
    moved = judge("auto", replies_to(state, 1, w=torch.full((4,), 1e4)), state).state["w"] - 1
    assert moved.norm() <= 5 * 5**0.5


def test_a_nearly_idle_client_cannot_stall_the_other_for_long():
    class Limits(Plugin):
        @property
        def needs(self):
            return Needs(limit=True)

        @hookimpl
        def score_clients(self):
            return None

    guard, state = Guard.from_config([Limits()]), {"w": torch.ones(1)}
    for _ in range(30):
        replies = [one_value("idle", state["w"] + 1e-6), one_value("honest", 2)]
        state = guard.run_round(state, replies).state
    assert state["w"].item() == pytest.approx(2, abs=0.01)


def test_two_survivors_of_a_median_are_limited():
    replies = [one_value("a", 0.1), one_value("b", 1e4), one_value("c", math.nan)]
    assert judge("median", replies).state["w"].item() == pytest.approx(0.3)


def test_a_rule_cannot_leave_a_negative_variance():
    class Overshoots(Plugin):
        @hookimpl
        def aggregate(self, changes):
            return -20 * changes.row(0)

    state = copy_state(nn.BatchNorm1d(2))
    outcome = judge([Overshoots()], replies_to(state, 3), state)
    assert outcome.state["running_var"].tolist() == pytest.approx([1.101] * 2)
    assert outcome.state["weight"].tolist() == pytest.approx([-1] * 2)


@pytest.mark.parametrize("clients", [2, 3, 16])
@pytest.mark.parametrize("value", [1e12, -1e38])
@pytest.mark.parametrize("exclude", [[], ["b"]])
def test_an_absurd_value_is_rejected(exclude, value, clients):
    state = {"w": torch.ones(4), "b": torch.ones(1)}
    replies = replies_to(state, clients, b=torch.tensor([value]))
    outcome = judge({"defenses": [], "exclude": exclude}, replies, state)
    assert outcome.flagged == [str(clients - 1)]
    assert outcome.state["b"].item() == pytest.approx(1.1, abs=0.01)


def test_clients_that_hardly_move_get_nobody_rejected():
    replies = [one_value("a", 1e-9), one_value("b", 1e-9), one_value("c", 0.5)]
    assert not judge([], replies).flagged


def test_one_of_two_cannot_set_an_excluded_tensor():
    state = {"w": torch.ones(4), "b": torch.ones(1)}
    outcome = judge({"exclude": "b"}, replies_to(state, 2, b=torch.tensor([500.0])), state)
    assert outcome.state["b"].item() == pytest.approx(1.1)


def test_an_excluded_tensor_may_start_infinite():
    state = {"w": torch.ones(4), "lowest": torch.tensor(math.inf)}
    replies = [
        ClientUpdate(str(x), {"w": state["w"] + 0.1, "lowest": torch.tensor(x)}, 1)
        for x in (-1.0, -2.0, -6.0)
    ]
    assert judge({"exclude": "lowest"}, replies, state).state["lowest"] == -2


def test_exclude_lifts_the_refusal_of_an_entry():
    state = {"w": torch.ones(2), "z": torch.zeros(1).cfloat(), "extra": {"version": 2}}
    replies = [
        ClientUpdate(str(i), {**state, "z": torch.tensor([i + 2j * i])}, 1) for i in (1, 2, 6)
    ]
    with pytest.raises(ConfigError, match="exclude"):
        judge("auto", replies, state)
    result = judge({"exclude": ["z", "extra"]}, replies, state).state
    assert (result["z"].item(), result["extra"]) == (2 + 4j, {"version": 2})


def test_the_default_limits_one_of_two_and_blames_nobody():
    state = {"w": torch.full((100,), 10.0)}
    outcome = judge("auto", replies_to(state, 2, w=state["w"] - 3), state)
    assert not outcome.flagged
    assert outcome.state["w"][0].item() == pytest.approx(10 + (0.1 - 5 * 0.1) / 2, abs=1e-4)
    assert "limit" in outcome.verdicts["1"].reasons[0]


def test_a_claim_never_gives_one_client_half_of_a_robust_rule():
    replies = [one_value("a", 1), one_value("b", 1.1), one_value("c", 90, count=10**6)]
    outcome = judge("geometric-median", replies)
    assert outcome.shares["c"] < 0.5
    assert outcome.state["w"].item() < 2


@pytest.mark.parametrize(("rule", "clients"), [("median", 3), ("krum", 5), ("bulyan", 7)])
def test_a_rejected_client_cannot_stall_a_round_of_the_smallest_size(rule, clients):
    guard = Guard.from_config(rule)
    replies = [one_value("bad", math.nan), *(one_value(str(i), 2) for i in range(clients - 1))]
    assert [judge(guard, replies).state["w"].item() for _ in range(6)] == [2] * 6


class Divides(Plugin):
    @hookimpl
    def score_clients(self, changes):
        _ = [1 / norm for norm in changes.norms.tolist()]


def test_a_reply_that_crashes_a_plugin_costs_only_its_sender():
    outcome = judge([Divides()], five(e=0))
    assert (outcome.flagged, outcome.state["w"].item()) == (["e"], 3.5)


def test_a_plugin_that_crashes_whoever_is_left_out_is_at_fault():
    with pytest.raises(PluginError, match="division"):
        Guard.from_config([Divides()]).run_round(ZERO, [one_value(id_, 0) for id_ in "abc"])
