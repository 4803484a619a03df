"""Watched clients, signals and blind spots, from a plugin to the log."""

import logging
import math
from typing import Any

import pytest
import torch

from fedsafe_plugins import (
    ClientUpdate,
    ConfigError,
    Guard,
    Host,
    Needs,
    Plugin,
    PluginError,
    Reply,
    Review,
    Score,
    Session,
    hookimpl,
)
from fedsafe_plugins.audit.report import terminal_summary, write_page
from released import logged_rounds, written_by_release
from small_rounds import ZERO, five, judge

ODD = Score(1, "its scanner differs", 0.7, 1, True, {"size": 0.123456, "far": math.inf})
BLIND = "It can't see backdoors. Set `server`."


class Says(Plugin):
    scores: Any = None
    blind: Any = None

    @hookimpl
    def start_run(self):
        logging.getLogger("fedsafe").info("fedsafe: the plugin's own line")
        return self.blind

    @hookimpl
    def score_clients(self):
        return self.scores


class AlsoSays(Says):
    pass


def test_a_watched_client_keeps_its_weight_and_is_not_accused(tmp_path, caplog):
    config = {"defenses": [Says(scores={"a": ODD})], "output_dir": tmp_path}
    with caplog.at_level(logging.INFO, "fedsafe"):
        outcome = judge(config, five())
    assert (outcome.watched, outcome.flagged) == (["a"], [])
    assert outcome.shares == judge([], five()).shares
    assert outcome.verdicts["a"].scores["says"] == ODD
    assert caplog.messages[1].endswith("0 flagged | 1 watched, not blamed: a")
    assert {line.levelno for line in caplog.records} == {logging.INFO}
    logged = logged_rounds(tmp_path)[0]["verdicts"]["a"]
    assert (logged["status"], logged["flagged"]) == ("watched", False)
    assert logged["scores"]["says"]["signals"] == {"size": 0.123}


def test_a_flag_outranks_watching_unless_the_client_is_trusted():
    flags = AlsoSays(scores={"a": Score(0), "b": Score(0)})
    defenses = [Says(scores={"a": ODD, "b": ODD}), flags]
    outcome = judge({"defenses": defenses, "trust": "b"}, five())
    assert (outcome.flagged, outcome.watched) == (["a"], ["b"])
    assert outcome.verdicts["a"].status == "judged"


def test_a_review_adds_to_the_same_plugins_score():
    class Reviews(Says):
        @hookimpl
        def post_aggregate(self):
            return Review({"a": Score(0, "harm"), "b": Score(1, watched=True)})

    outcome = judge([Reviews(scores={"a": ODD, "b": Score(1)})], five())
    assert (outcome.flagged, outcome.watched) == (["a"], ["b"])
    assert outcome.verdicts["b"].reasons == ("reviews: its update is unusual",)
    score = outcome.verdicts["a"].scores["reviews"]
    assert (score.value, score.threshold, score.signals) == (0.7, 1, ODD.signals)


def test_a_limited_reply_is_watched():
    class Limits(Says):
        @property
        def needs(self):
            return Needs(limit=True)

    outcome = judge([Limits()], five(e=100))
    assert (outcome.watched, outcome.flagged) == (["e"], [])
    assert outcome.verdicts["e"].reasons[0].endswith("scaled down to 12% of its size")


def test_the_toolkits_metrics_count_watched_replies():
    session = Session([Says(scores={"a": ODD})], Host())
    session.broadcast(session.start(ZERO))
    replies = [Reply(update.client_id, update.state, 10) for update in five()]
    metrics = session.aggregate(replies, lambda handed: handed.outcome.state).metrics
    assert (metrics["fedsafe-watched"], metrics["fedsafe-flagged"]) == (1, 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"watched": "no"},
        {"signals": [1.0]},
        {"signals": {1: 1.0}},
        {"signals": {"size": math.nan}},
        {"signals": {"size": torch.tensor(1.0)}},
    ],
)
def test_a_malformed_score_is_named(fields):
    with pytest.raises(PluginError, match=f"says gave client 'a' {next(iter(fields))}="):
        judge([Says(scores={"a": Score(1, **fields)})], five())


@pytest.mark.parametrize("blind", [BLIND, [""], [1]])
def test_malformed_blind_spots_are_named(blind):
    with pytest.raises(PluginError, match="says: start_run must return"):
        judge([Says(blind=blind)], five())


def test_blind_spots_come_first_at_each_start(tmp_path, caplog):
    caplog.set_level(logging.INFO, "fedsafe")
    for mode, later in (("monitor", "nothing to resume"), ("enforce", "going on after round 2")):
        caplog.clear()
        defenses = [Says(blind=[BLIND]), AlsoSays(blind=[BLIND, "Nor this."])]
        config = {"defenses": defenses, "mode": mode, "output_dir": tmp_path, "resume": True}
        guard = Guard.from_config(config)
        state = guard.initial_state(ZERO)
        for _ in range(2):
            replies = [ClientUpdate(id_, {"w": state["w"] + 1}, 1) for id_ in "abc"]
            state = guard.run_round(state, replies).state
        guard.finish()
        assert caplog.messages[0] == f"fedsafe: this setup has blind spots. {BLIND} Nor this."
        assert [caplog.text.count(text) for text in (BLIND, later, "own line")] == [1, 1, 2]
    assert [x["blind_spots"] for x in logged_rounds(tmp_path)] == [[BLIND, "Nor this."]] * 4


def test_a_defense_that_monitor_mode_goes_without_is_a_blind_spot():
    class Refuses(Says):
        @hookimpl
        def start_run(self):
            raise ConfigError("Set `head`.")

    [spot] = judge({"defenses": [Refuses()], "mode": "monitor"}, five()).blind_spots
    assert spot.startswith("refuses is not running.")
    assert spot.endswith("Set `head`.")


def test_a_released_run_goes_on_with_watching(tmp_path):
    folder = written_by_release("committed", tmp_path, write=None)
    defense = Says(scores={"a": ODD}, blind=[BLIND])
    guard = Guard.from_config({"defenses": [defense], "output_dir": folder, "resume": True})
    state = guard.initial_state({"w": torch.zeros(2)})
    guard.run_round(state, [ClientUpdate("a", {"w": torch.ones(2)}, 1)])
    assert [line["version"] for line in logged_rounds(folder)] == [1, 2]
    text = terminal_summary(folder)
    assert f"In round 2: {BLIND}" in text
    assert "a: 1 of 2 rounds, last in round 2: says: its scanner differs" in text
    assert "blind-spots" in write_page(folder).read_text(encoding="utf-8")
