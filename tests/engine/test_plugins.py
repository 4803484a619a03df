import math
import sys
from contextlib import contextmanager

import pytest
import torch

from fedsafe_plugins import (
    ConfigError,
    Guard,
    Host,
    Needs,
    Plugin,
    PluginError,
    Score,
    Training,
    answer_question,
    hookimpl,
    record_evidence,
)
from small_rounds import ZERO, five, judge


def plugin_with(**methods):
    return type("Mine", (Plugin,), {"__module__": __name__, **methods})()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"score_client": hookimpl(lambda self: None)}, "Did you mean 'score_clients'"),
        ({"score_clients": lambda self: None}, "would never run"),
        ({"score_clients": hookimpl(lambda self, changes=None: None)}, "never get a value"),
        ({"score_clients": hookimpl(lambda self, *, changes: None)}, "never get a value"),
        ({"score_clients": hookimpl(lambda self, updates: None)}, "updates"),
        ({"score_clients": hookimpl(tryfirst=True)(lambda self: None)}, "order of the config"),
        ({"record_training": hookimpl(lambda self: None)}, "staticmethod"),
        ({}, "no hooks"),
    ],
)
def test_a_hook_that_would_fail_in_silence_is_refused(methods, message):
    with pytest.raises(ConfigError, match=message) as error:
        Guard.from_config([plugin_with(**methods)])
    assert "mine" in str(error.value)


@pytest.mark.parametrize(
    ("hook", "body"),
    [
        ("score_clients", lambda self: 1 / 0),
        ("score_clients", lambda self: {"a": Score(math.nan)}),
        ("score_clients", lambda self: {"a": Score(1.5)}),
        ("score_clients", lambda self: {"a": 1.0}),
        ("score_clients", lambda self: {"nobody": Score(0)}),
        ("score_clients", lambda self: [1, 1]),
        ("pre_aggregate", lambda self: None),
        ("pre_aggregate", lambda self, changes: changes.select([0])),
        ("pre_aggregate", lambda self, changes: changes.scaled(changes.norms * math.nan)),
        ("aggregate", lambda self: torch.tensor([math.nan])),
        ("aggregate", lambda self: torch.zeros(2)),
        ("aggregate", lambda self: None),
        ("post_round", lambda self: 1 / 0),
    ],
)
def test_a_broken_plugin_stops_the_run_under_its_name(hook, body):
    with pytest.raises(PluginError, match="mine"):
        judge([plugin_with(**{hook: hookimpl(body)})], five())


def test_transforms_run_in_the_listed_order():
    double = plugin_with(
        pre_aggregate=hookimpl(lambda self, changes: changes.scaled(torch.tensor([2.0])))
    )
    clip = {"name": "norm-clip", "max_norm": 3}
    assert judge([double, clip], five()[4:]).state["w"].item() == pytest.approx(3)
    assert judge([clip, double], five()[4:]).state["w"].item() == pytest.approx(6)


def test_two_aggregation_rules_are_refused():
    with pytest.raises(ConfigError, match="median and trimmed-mean"):
        Guard.from_config("median,trimmed-mean")


class Echo(Plugin):
    """Trusts the clients that echo what it sent, both with their update and when asked."""

    @property
    def needs(self):
        return Needs(exchange=True)

    @hookimpl
    def instruct_clients(self, round):
        return {"say": round.number}

    @staticmethod
    @hookimpl
    @contextmanager
    def record_training(instructions):
        evidence = {}
        yield evidence
        evidence["echo.said"] = torch.tensor(instructions["say"])

    @staticmethod
    @hookimpl
    def answer_server(question):
        return {"echo.said": torch.tensor(question["say"])}

    @hookimpl
    def score_clients(self, round, changes):
        answers = round.ask_clients({"a": {"say": 1.0}, "b": {"say": math.nan}})
        return {id_: Score(float(id_ in answers)) for id_ in changes.ids}


@pytest.fixture
def installed_echo(tmp_path, monkeypatch):
    (tmp_path / "echo-1.dist-info").mkdir()
    (tmp_path / "echo-1.dist-info/METADATA").write_text("Name: echo\nVersion: 1\n")
    (tmp_path / "echo-1.dist-info/entry_points.txt").write_text(
        "[fedsafe.defenses]\necho = echo_plugin:Echo\nbroken = no_such_module:Plugin\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "echo_plugin", sys.modules[__name__])


@pytest.mark.usefixtures("installed_echo")
def test_an_installed_plugin_is_off_until_named():
    assert Guard.from_config("median").instructions(ZERO) == {}
    with pytest.raises(PluginError, match="broken: can't import"):
        Guard.from_config("broken")


@pytest.mark.usefixtures("installed_echo")
def test_instructions_and_questions_reach_the_client_hooks():
    training = Training(torch.nn.Linear(1, 1))
    guard = Guard.from_config("echo")
    guard.attach(
        Host(ask_clients=lambda asked: {c: answer_question(q, training) for c, q in asked.items()})
    )
    with record_evidence(guard.instructions(ZERO), training) as evidence:
        assert not evidence
    assert evidence == {"echo.said": 1}
    assert list(guard.run_round(ZERO, five()).shares) == ["a"]
