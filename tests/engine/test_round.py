import copy
import json
import logging
import math

import pytest
import torch

from fedsafe_plugins import (
    Aggregate,
    ClientUpdate,
    ConfigError,
    FedSafeError,
    Guard,
    Host,
    Needs,
    Plugin,
    Score,
    SkipRound,
    hookimpl,
)
from small_rounds import ZERO, five, judge, one_value, random_round


class Fixed(Plugin):
    weights: dict[str, float]
    skip: bool = False

    @hookimpl
    def score_clients(self):
        scores = {id_: Score(weight) for id_, weight in self.weights.items()}
        if self.skip:
            raise SkipRound("asked to", scores)
        return scores


class AlsoFixed(Fixed):
    pass


def test_weights_multiply_and_weigh_the_mean():
    outcome = judge([Fixed(weights={"d": 0.5, "e": 0}), AlsoFixed(weights={"d": 0.5})], five())
    assert outcome.verdicts["d"].weight == 0.25
    assert outcome.flagged == ["d", "e"]
    assert outcome.verdicts["e"].reasons
    assert outcome.state["w"].item() == pytest.approx((1 + 2 + 4 + 7 / 4) / 3.25)


def test_a_rule_that_cannot_weigh_leaves_flagged_clients_out():
    assert judge([Fixed(weights={"d": 0.4, "e": 0.4}), "median"], five()).state["w"].item() == 2


def test_a_rule_left_with_too_few_survivors_still_applies_the_round():
    outcome = judge([Fixed(weights=dict.fromkeys("cde", 0)), "median"], five())
    assert outcome.state["w"].item() == 1.5


def test_a_rule_can_add_verdicts():
    class First(Plugin):
        @hookimpl
        def aggregate(self, changes, weights):
            return Aggregate(changes.row(0), {"e": Score(0, "last")})

    outcome = judge([First()], five())
    assert outcome.state["w"].item() == 1
    assert outcome.verdicts["e"].reasons == ("first: last",)
    assert "e" not in outcome.shares


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        (Fixed(weights=dict.fromkeys("abcde", 0.2)), "every client was flagged"),
        (Fixed(weights={"e": 0}, skip=True), "fixed: asked to"),
    ],
)
def test_a_skip_keeps_the_old_model_and_the_verdicts(plugin, reason):
    outcome = judge([plugin], five(), {"w": torch.tensor([0.5])})
    assert (outcome.skipped, outcome.skip_reason, outcome.survivors) == (True, reason, [])
    assert outcome.state["w"].item() == 0.5
    assert "e" in outcome.flagged


def test_survivors_carry_weights_and_clipping_to_a_toolkits_own_rule():
    guard = Guard.from_config(
        [Fixed(weights={"a": 0.4, "b": 0.5}), {"name": "norm-clip", "max_norm": 5}]
    )
    guard.attach(Host(own_rule=True))
    survivors = guard.run_round(ZERO, five()).survivors
    assert [update.num_examples for update in survivors] == [5, 10, 10, 10]
    assert [update.state["w"].item() for update in survivors] == pytest.approx([2, 4, 5, 5])


def test_monitor_mode_judges_and_changes_nothing():
    outcome = judge({"defenses": "multi-krum,norm-clip,median", "mode": "monitor"}, five())
    assert outcome.flagged == ["e"]
    assert outcome.state["w"].item() == pytest.approx(22.8)


@pytest.mark.parametrize("config", [[], "median", "multi-krum,norm-clip"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_state_comes_back_as_it_came_in_any_order(config, dtype):
    global_state, updates = random_round(7, dtype=dtype)
    for i, state in enumerate([global_state, *(update.state for update in updates)]):
        state.update(batches=torch.tensor(i), mask=torch.tensor([True]), empty=torch.ones(0, 2))
        state["t0"] = state["t0"].T.requires_grad_()
    before = copy.deepcopy([global_state, *(update.state for update in updates)])
    state = judge(config, updates, global_state).state
    assert [(k, t.shape, t.dtype) for k, t in state.items()] == [
        (k, t.shape, t.dtype) for k, t in global_state.items()
    ]
    assert not any(tensor.requires_grad for tensor in state.values())
    shuffled = [
        ClientUpdate(u.client_id, dict(reversed(u.state.items())), u.num_examples)
        for u in updates[::-1]
    ]
    torch.testing.assert_close(judge(config, shuffled, global_state).state, state, rtol=0, atol=0)
    after = [global_state, *(update.state for update in updates)]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_integer_buffers_are_not_judged_and_take_the_lower_median():
    replies = [
        ClientUpdate(u.client_id, {**u.state, "n": torch.tensor(n)}, 10)
        for u, n in zip(five(), (10, 900000, 12, 13, 14), strict=True)
    ]
    global_state = {**ZERO, "n": torch.tensor(0)}
    assert judge("krum", replies, global_state).state["w"].item() == 2
    assert judge("multi-krum", replies, global_state).state["n"].item() == 12


def test_unchanged_clients_leave_the_model_exactly_as_it_was():
    global_state, _ = random_round(0)
    replies = [ClientUpdate(str(i), global_state, i + 1) for i in range(7)]
    torch.testing.assert_close(judge([], replies, global_state).state, global_state, rtol=0, atol=0)


def test_rounds_that_stay_too_small_stop_the_run():
    guard = Guard.from_config("median")
    for replies in [five()[:2]] * 4 + [five()] + [five()[:2]] * 4:
        guard.run_round(ZERO, replies)
    with pytest.raises(FedSafeError, match="5 rounds in a row"):
        guard.run_round(ZERO, five()[:2])


def test_a_run_that_was_never_guarded_or_never_applied_ends_in_an_error():
    guard = Guard.from_config([])
    with pytest.raises(FedSafeError, match="no round guarded"):
        guard.finish()
    guard.run_round(ZERO, [one_value("a", math.nan)])
    with pytest.raises(FedSafeError, match="NaN"):
        guard.finish()
    guard.run_round(ZERO, five())
    guard.finish()


def test_every_unmet_need_is_reported_at_once():
    class Needy(Fixed):
        @property
        def needs(self):
            return Needs(evidence=("x",), exchange=True, server_model=True)

    guard = Guard.from_config([Needy(weights={}), "median"])
    with pytest.raises(ConfigError) as error:
        guard.attach(Host("Toy", own_rule=True, carries_evidence=False, clients_per_round=2))
    assert len(str(error.value).splitlines()) == 5


def test_the_log_has_one_safe_line_and_one_record_a_round(tmp_path, caplog):
    config = {"defenses": "median", "output_dir": tmp_path / "run"}
    guard = Guard.from_config(config)
    hostile = "x\n\x1b[2J"
    with caplog.at_level(logging.INFO, "fedsafe"):
        guard.run_round(ZERO, [*five(313.37), one_value(hostile, math.nan)])
        guard.run_round(ZERO, [])
    assert [line.isprintable() for line in caplog.messages] == [True, True]
    assert "5 of 6 replies used; 1 flagged" in caplog.messages[0]
    text = (tmp_path / "run" / "rounds.jsonl").read_text()
    first, second = map(json.loads, text.splitlines())
    assert first["verdicts"][hostile]["flagged"]
    assert (second["round"], second["skipped"]) == (2, True)
    assert "313" not in json.dumps(first["verdicts"])
    with pytest.raises(ConfigError, match="another run's log"):
        judge(config, five())
    assert (tmp_path / "run" / "rounds.jsonl").read_text() == text
