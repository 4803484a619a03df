import math

import numpy as np
import pytest
import torch

from fedsafe_plugins import MAX_EVIDENCE_BYTES, ClientUpdate, ConfigError, NoUpdate
from small_rounds import ZERO, five, judge, one_value

ONE = torch.ones(1)


def with_state(state):
    return ClientUpdate("e", state, 10)


BAD_REPLIES = {
    "nan": (one_value("e", math.nan), "NaN"),
    "infinity": (one_value("e", math.inf), "infinity"),
    "near float32's end": (one_value("e", 3e38), "exceeds"),
    "overflows when narrowed": (with_state({"w": torch.tensor([1e300], dtype=float)}), "finite"),
    "missing key": (with_state({}), "missing ['w']"),
    "extra key": (with_state({"w": ONE, "x": ONE}), "unexpected ['x']"),
    "shape": (with_state({"w": torch.ones(2)}), "(2,), not (1,)"),
    "integers": (with_state({"w": ONE.long()}), "torch.int64"),
    "complex": (with_state({"w": ONE.cfloat()}), "complex64"),
    "sparse": (with_state({"w": ONE.to_sparse()}), "dense and real"),
    "meta": (with_state({"w": ONE.to("meta")}), "dense and real"),
    "text": (with_state({"w": "1"}), "dense and real"),
    "no mapping": (with_state(None), "mapping"),
    "negative count": (one_value("e", 1, -5), "count"),
    "nan count": (one_value("e", 1, math.nan), "count"),
    "endless count": (one_value("e", 1, 10**400), "count"),
    "vanishing count": (one_value("e", math.nan, 5e-324), "count"),
    "text count": (one_value("e", 1, "10"), "count"),
    "boolean count": (one_value("e", 1, True), "count"),
    "evidence no mapping": (one_value("e", 1, evidence=[ONE]), "evidence"),
    "evidence no tensor": (one_value("e", 1, evidence={"x": object()}), "evidence 'x'"),
    "evidence nan": (one_value("e", 1, evidence={"x": ONE * math.nan}), "evidence 'x'"),
    "evidence too many": (one_value("e", 1, evidence={str(i): ONE for i in range(65)}), "64"),
    "evidence too big": (
        one_value("e", 1, evidence={"x": ONE.expand(MAX_EVIDENCE_BYTES)}),
        "limit",
    ),
    "unreadable": (NoUpdate("e", "rejected", "not an array"), "not an array"),
}


@pytest.mark.parametrize(("reply", "reason"), BAD_REPLIES.values(), ids=BAD_REPLIES)
@pytest.mark.parametrize(
    ("config", "expected"), [([], 3.5), ("median", 3), ([{"name": "krum", "malicious": 0}], 2)]
)
def test_a_bad_reply_costs_only_its_sender(reply, reason, config, expected):
    outcome = judge(config, [reply, *five()[:4]])
    assert outcome.state["w"].item() == pytest.approx(expected)
    assert outcome.verdicts["e"].weight == 0
    assert reason in outcome.verdicts["e"].reasons[0]
    assert all(outcome.verdicts[id_].status == "judged" for id_ in "abcd")


def test_every_reply_under_a_repeated_id_is_dropped():
    outcome = judge([], [*five(), one_value("e", 5)])
    assert outcome.state["w"].item() == pytest.approx(3.5)
    assert "2 replies" in outcome.verdicts["e"].reasons[0]


@pytest.mark.parametrize(("counts", "expected"), [((0, 0), 0), ((0, 5), 6), ((-5, 5), 6)])
def test_zero_and_negative_counts(counts, expected):
    outcome = judge([], [one_value("a", 2, counts[0]), one_value("b", 6, counts[1])])
    assert outcome.state["w"].item() == expected
    assert outcome.skipped == (expected == 0) == bool(outcome.skip_reason)
    assert outcome.verdicts["a"].flagged == (counts[0] < 0)


def test_an_inflated_count_is_capped_without_blame():
    replies = [one_value("a", 0, np.int64(10)), one_value("b", 4, 10**12)]
    outcome = judge([], replies)
    assert outcome.state["w"].item() == pytest.approx(3)
    assert outcome.verdicts["b"].weight == 1
    assert "count as 30" in outcome.verdicts["b"].reasons[0]
    uncapped = judge({"defenses": [], "max_examples_ratio": None}, replies)
    assert uncapped.state["w"].item() == pytest.approx(4)


def test_the_cap_ignores_replies_that_were_screened_out():
    bad = [one_value(id_, math.nan, 1) for id_ in "xyz"]
    outcome = judge([], [one_value("a", 0, 10), one_value("b", 4, 30), *bad])
    assert outcome.state["w"].item() == pytest.approx(3)


def test_a_bad_value_is_found_however_small_its_share():
    assert judge([], [*five()[:4], one_value("e", math.inf, 1e-18)]).flagged == ["e"]


def test_a_wider_dtype_cannot_overflow_the_model():
    outcome = judge([], [one_value("a", 2), one_value("b", 1e6)], {"w": torch.zeros(1).half()})
    assert outcome.state["w"].tolist() == [2]


def test_lost_replies_blame_nobody():
    replies = [NoUpdate(id_, "lost", "timed out") for id_ in "ab"] + five()[2:]
    assert judge("median", replies).state["w"].item() == 7
    outcome = judge([{"name": "krum", "malicious": 1}], replies)
    assert not outcome.skipped
    assert set(outcome.verdicts) == set("abcde")
    assert not {"a", "b"} & {*outcome.flagged}


def test_a_monitored_run_goes_on_once_the_toolkit_has_taken_in_a_nan():
    outcome = judge({"defenses": "median", "mode": "monitor"}, five(), {"w": ONE * math.nan})
    assert "global state holds NaN" in outcome.skip_reason
    assert not outcome.flagged


def test_masked_replies_are_an_error():
    masked = [ClientUpdate(id_, {"w": torch.tensor([2**31 - 7])}, 10) for id_ in "abc"]
    with pytest.raises(ConfigError, match="single updates are hidden"):
        judge("median", masked)


@pytest.mark.parametrize(
    ("global_state", "message"),
    [
        ({}, "nothing to defend"),
        ([ONE], "state_dict"),
        ({"w": np.zeros(1)}, "torch tensor"),
        ({"w": ZERO["w"] * math.nan}, "global state holds NaN"),
    ],
)
def test_a_bad_global_state_is_not_the_clients_fault(global_state, message):
    with pytest.raises(ConfigError, match=message):
        judge([], five(), global_state)
