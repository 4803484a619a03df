"""Small rounds whose results were worked out on paper."""

import math

import numpy as np
import pytest
import torch
from pytest import approx  # noqa: PT013

from fedsafe_plugins import ClientUpdate, ConfigError, Guard, NoUpdate
from rule_rounds import draw, play, rule, step_up, weights
from small_rounds import five, judge


@pytest.mark.parametrize(
    ("config", "value", "flagged"),
    [
        ("median", 4, ""),
        (rule("krum", malicious=1), 2, "acde"),
        (rule("multi-krum", malicious=1, keep=4), 3.5, "e"),
        (rule("trimmed-mean", trim=0.2), 13 / 3, ""),
        (rule("trimmed-mean", trim=0.1), 13 / 3, ""),
        ("geometric-median", 4, ""),
        ("norm-clip", (1 + 2 + 4 + 4 + 4) / 5, ""),
        (rule("centered-clip", radius=5), (1 + 2 + 4 + 5 + 5) / 5, ""),
        # From v = 3.4: the pulls are -2.4, -1.4, 0.6, 3.6 and 5.
        (rule("centered-clip", radius=5, steps=2), 3.4 + 5.4 / 5, ""),
        # Four rows become 3.5, and e's (2 + 4 + 7 + 100) / 4.
        (rule("nnm", malicious=1), (4 * 3.5 + 28.25) / 5, ""),
        (rule("dnc", malicious=1), 3.5, "e"),
        (rule("fltrust", train=step_up), 1, ""),
    ],
)
def test_five_clients_with_one_attacker(config, value, flagged):
    outcome = judge(config, five())
    assert outcome.state["w"].item() == approx(value, rel=1e-5)
    assert outcome.flagged == list(flagged)
    assert all(outcome.verdicts[id_].reasons for id_ in flagged)


@pytest.mark.parametrize("trim", [0.5, -0.1, math.nan])
def test_an_impossible_trim_is_refused(trim):
    with pytest.raises(ConfigError, match="trim"):
        Guard.from_config(rule("trimmed-mean", trim=trim))


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
def test_an_unusable_value_is_screened_out_before_the_median(value):
    outcome = judge("median", five(e=value))
    assert (outcome.state["w"].item(), outcome.flagged) == (3, ["e"])


def test_krum_ignores_a_batch_counter():
    updates = [
        ClientUpdate(update.client_id, {**update.state, "seen": torch.tensor(seen)}, 10)
        for update, seen in zip(five(), (10, 900_000, 12, 13, 14), strict=True)
    ]
    state = judge("krum", updates, {"w": torch.zeros(1), "seen": torch.tensor(0)}).state
    assert (state["w"].item(), state["seen"].shape, state["seen"].dtype) == (2, (), torch.int64)


def test_a_bfloat16_median_stays_bfloat16():
    change, outcome = play("median", [65536, 131072, 196608], dtype=torch.bfloat16)
    assert (change.item(), outcome.state["t0"].dtype) == (131072, torch.bfloat16)


def test_lost_replies_shrink_the_round_and_blame_nobody():
    replies = [NoUpdate("a", "lost", "timeout"), NoUpdate("b", "lost", "timeout"), *five()[2:]]
    assert judge("median", replies).state["w"].item() == 7
    guard = Guard.from_config("krum")
    for _ in range(6):
        outcome = judge(guard, replies)
        assert outcome.state["w"].item() == 4
        assert not {"a", "b"} & {*outcome.flagged}


def test_bulyan_reruns_krum_for_each_pick():
    # Krum picks 4, 2, 7 and 0, then 11 in a tie with 16. Nearest their median, 4, are 2 and 7.
    change, outcome = play(rule("bulyan", malicious=1), [0, 2, 4, 7, 11, 16, 100])
    assert change.item() == approx(13 / 3)
    assert outcome.flagged == ["c005", "c006"]


def test_residual_moves_an_outlier_onto_the_line():
    # The line is 0, 1, 2, 3, 4 and fits the first four exactly, which share the weight but for
    # the outlier's: its confidence is about 1e-9.
    change, outcome = play("residual", [0, 1, 2, 3, 1000])
    assert change.item() == approx(1.5)
    assert outcome.flagged == ["c004"]


def test_residual_weighs_equally_when_every_confidence_is_one():
    change, outcome = play("residual", [0, 1, 2, 3])
    assert (change.item(), weights(outcome)) == (1.5, [1] * 4)


def test_foolsgold_excludes_twins_and_pardons_who_is_only_near_them():
    # The third has a cosine of 0.6 to the twins, pardoned to 0.36.
    _, outcome = play("foolsgold", [[1, 0, 0], [2, 0, 0], [3, 4, 0], [0, 0, 1]])
    assert weights(outcome) == approx([0, 0, min(1, math.log(0.64 / 0.36) + 0.5), 1])
    assert "'c001'" in outcome.verdicts["c000"].reasons[0]


def test_foolsgold_keeps_the_model_when_all_histories_are_alike():
    change, outcome = play("foolsgold", draw(1) * [[1], [3], [7]])
    assert outcome.skip_reason == "every client was flagged"
    assert not change.any()


def test_flair_penalises_both_ends():
    # In round 1 the flip score is the squared norm: a and e get -0.6, the others 0.4.
    low, high = math.exp(-0.6), math.exp(0.4)
    outcome = judge(rule("flair", malicious=1), five())
    assert outcome.state["w"].item() == approx((101 * low + 13 * high) / (2 * low + 3 * high))


def test_a_flagged_client_under_a_new_id_is_trusted_no_more_than_a_known_one():
    for name in ("flair", "fedrola"):
        guard = Guard.from_config(name)
        for newcomer in ("old", "new"):
            rows = np.diag([1.0, 2, 3, 4, 9]).repeat(3, axis=1)
            _, outcome = play(guard, rows, ids=[*"abcd", newcomer])
        assert outcome.verdicts["new"].weight < outcome.verdicts["c"].weight


def test_fedrola_has_no_vote_against_half_of_the_round():
    rows = np.tile([[1, 0, 0, 0]] * 3 + [[0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], 3)
    assert weights(play("fedrola", rows)[1]) == [1] * 6
    assert weights(play("fedrola", [*rows, -rows[0]])[1]) == [0, 0, 0, 1, 1, 1, 1]


def test_fltrust_scales_small_changes_up_and_gives_a_zero_change_no_trust():
    config = rule("fltrust", train="rule_rounds:step_up")
    change, outcome = play(config, [[1e-3, 1e-3], [5, 0], [-1, 0], [0, 0], [1e-23, 4e-23]])
    trust = 1 / math.sqrt(2)
    assert change == approx(np.array([1 + trust * math.sqrt(2), 1]) / (1 + trust))
    assert outcome.flagged == ["c002", "c003", "c004"]


def test_fltrust_keeps_the_model_when_it_trusts_nobody():
    change, outcome = play(rule("fltrust", train=step_up), [-1, -2])
    assert (change.item(), outcome.skipped, len(outcome.flagged)) == (0, True, 2)


def test_fltrust_trains_on_a_copy():
    def train(state):
        state["t0"] += 2
        return state

    assert play(rule("fltrust", train=train), [5])[0].item() == approx(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a model on the server"),
        ({"train": "no_such_module:train"}, "train"),
        ({"train": lambda state: None}, "whole trained state"),
        ({"train": lambda state: {"t0": state["t0"] / 0}}, "NaN"),
    ],
)
def test_fltrust_refuses_a_bad_training_step(options, message):
    with pytest.raises(ConfigError, match=message):
        play(rule("fltrust", **options), [1])


def test_dnc_keeps_only_who_stays_in_every_pass():
    rows = draw(9, size=200)
    one, many = (
        play(rule("dnc", malicious=1, coordinates=3, passes=passes), rows)[1].flagged
        for passes in (1, 6)
    )
    assert len(one) == 1
    assert set(one) < set(many)


@pytest.mark.parametrize("name", ["foolsgold", "flair", "centered-clip"])
def test_history_of_another_model_is_refused(name):
    guard = Guard.from_config(name)
    play(guard, draw(5, size=30))
    with pytest.raises(ConfigError, match="30 values"):
        play(guard, draw(5, size=31))
