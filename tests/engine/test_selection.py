import math

import pytest
import torch

from fedsafe_plugins import ClientUpdate, ConfigError, FedSafeError, Guard
from small_rounds import judge

START = {"body.weight": torch.zeros(2), "head.weight": torch.zeros(2), "head.bias": torch.zeros(1)}


def reply(id_, body, head=None):
    state = {key: x + (body if "body" in key else head or 0) for key, x in START.items()}
    return ClientUpdate(id_, {k: x for k, x in state.items() if head or "body" in k}, 1)


@pytest.mark.parametrize("setting", [{"exclude": "head"}, {"exclude": ["h*"]}, {"include": "body"}])
def test_defenses_do_not_see_excluded_tensors_and_one_client_cannot_move_them(setting):
    replies = [reply("a", 1, 1), reply("b", 1, 2), reply("c", 1.1, 900), reply("d", 50, 9)]
    outcome = judge(
        {"defenses": [{"name": "multi-krum", "malicious": 1}], **setting},
        [*replies, reply("e", 0.9, 3)],
        START,
    )
    assert outcome.flagged == ["d"]
    assert list(outcome.state) == list(START)
    assert outcome.state["head.bias"] == 2.5


def test_under_screening_alone_they_are_screened_and_averaged():
    replies = [reply("a", 1, 1), reply("b", 1, 2), reply("c", 1, 9), reply("d", 1, math.nan)]
    outcome = judge({"defenses": [], "exclude": "head"}, replies, START)
    assert outcome.flagged == ["d"]
    assert outcome.state["head.bias"].item() == pytest.approx(4)


def test_clients_may_keep_excluded_tensors():
    outcome = judge({"exclude": "head"}, [reply(id_, 1) for id_ in "abc"], START)
    assert (outcome.state["body.weight"].sum(), outcome.state["head.bias"]) == (2, 0)


def test_a_partly_shared_model_without_the_setting_soon_stops_and_names_it():
    guard = Guard.from_config()
    for _ in range(4):
        assert guard.run_round(START, [reply(id_, 1) for id_ in "abc"]).skipped
    with pytest.raises(FedSafeError, match=r"head\.weight.*`exclude`"):
        guard.run_round(START, [reply(id_, 1) for id_ in "abc"])


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"exclude": "haed.bias"}, "Did you mean 'head.bias'"), ({"exclude": "*"}, "nothing to")],
)
def test_a_wrong_pattern_is_refused(setting, message):
    with pytest.raises(ConfigError, match=message):
        judge(setting, [], START)


def test_fedrace_refuses_an_excluded_head():
    state = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 4)).state_dict()
    with pytest.raises(ConfigError, match="is excluded"):
        judge({"defenses": "fedrace", "exclude": "1"}, [], state)
