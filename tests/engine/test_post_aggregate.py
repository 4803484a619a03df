import pytest
import torch

from fedsafe_plugins import (
    Guard,
    Host,
    Mean,
    Plugin,
    PluginError,
    Reply,
    Review,
    Score,
    Session,
    SkipRound,
    Toolkit,
    hookimpl,
)
from released import logged_rounds
from reviewers import TWINS, Halves
from small_rounds import ZERO, five, judge, one_value


class Answers(Plugin):
    answer: object

    @hookimpl
    def post_aggregate(self, state, changes, aggregate_without):
        return self.answer(state["w"].item(), changes.ids, aggregate_without)


def blame_while_over(limit):
    return Answers(answer=lambda w, ids, _: Review({ids[-1]: Score(w <= limit, "too large")}))


def three_rounds(config):
    guard, state = Guard.from_config(config), ZERO
    for _ in range(3):
        state = guard.run_round(state, [one_value(x, state["w"] + ord(x)) for x in "adgkz"]).state
    return state["w"].item()


@pytest.mark.parametrize("rule", [[], ["centered-clip"], ["flair"], ["nnm", "median"]], ids=str)
@pytest.mark.parametrize("name", TWINS)
def test_an_abandoned_attempt_leaves_no_trace_in_a_rule(name, rule):
    reviewer, twin = TWINS[name]
    assert three_rounds([*reviewer, *rule]) == three_rounds([*twin, *rule])


def test_a_repair_is_the_result_and_is_logged(tmp_path):
    outcome = judge({"defenses": [Halves(), "median"], "output_dir": tmp_path}, five())
    assert outcome.state["w"] == 2
    assert logged_rounds(tmp_path)[0]["notes"] == ["halves: repaired the model"]


def test_clients_are_left_out_until_the_model_is_accepted():
    outcome = judge([blame_while_over(2.5)], five())
    assert (outcome.flagged, list(outcome.shares)) == (["d", "e"], ["a", "b", "c"])
    assert outcome.state["w"].item() == pytest.approx(7 / 3)
    assert judge([blame_while_over(0)], five()).skip_reason == "every client was flagged"


def test_a_trusted_client_stays_in():
    outcome = judge({"defenses": [blame_while_over(2.5)], "trust": "e"}, five())
    assert (outcome.flagged, outcome.state["w"].item()) == ([], pytest.approx(22.8))


def test_a_preview_runs_the_listed_rule():
    def answer(w, ids, without):
        assert [without(x)["w"].item() for x in ("", "a", "de")] == [4, 5.5, 2]
        assert without("abcde") is None

    assert judge([Answers(answer=answer), "median"], five()).state["w"] == 4


def test_monitor_mode_only_tells():
    for plugin, flagged in ((Halves(), []), (blame_while_over(4), ["e"])):
        outcome = judge({"defenses": [plugin], "mode": "monitor"}, five())
        assert (outcome.flagged, outcome.state["w"].item()) == (flagged, pytest.approx(22.8))


@pytest.mark.parametrize(
    "answer",
    [
        {},
        {"w": torch.zeros(2)},
        {"w": torch.tensor([torch.nan])},
        7,
        Review({"a": Score(0.7)}),
        Review({"nobody": Score(0)}),
    ],
    ids=str,
)
def test_a_wrong_answer_names_the_plugin(answer):
    with pytest.raises(PluginError, match=r"^answers"):
        judge([Answers(answer=lambda *_: answer)], five())


def test_a_loop_with_its_own_step_gets_the_reviewed_model_from_commit(tmp_path):
    def at_most_ten(w, *_):
        if w > 10:
            raise SkipRound("too large")

    guard = Guard.from_config({"defenses": [Answers(answer=at_most_ten)], "output_dir": tmp_path})
    guard.attach(Host(commits=True))
    for factor, expected in ((2, 8), (3, 0)):
        mean = guard.run_round(ZERO, five(e=6)).state
        assert guard.commit({"w": factor * mean["w"]})["w"] == expected
    assert [(x["round"], x["skipped"]) for x in logged_rounds(tmp_path)] == [(1, False), (2, True)]


@pytest.mark.parametrize(("repeatable", "handed"), [(True, [22.8, 3.5]), (False, [3.5])])
def test_a_step_that_cannot_be_taken_back_never_sees_a_blamed_client(repeatable, handed):
    seen, optimizer = [], {"steps": 0}

    def step(handover):
        assert isinstance(handover, Mean)
        seen.append(handover.state["w"].item())
        optimizer["steps"] += 1
        return handover.state

    toolkit = Toolkit(get_optimizer=lambda: optimizer, set_optimizer=optimizer.update)
    session = Session([blame_while_over(4)], Host(repeatable_step=repeatable), toolkit)
    session.broadcast(session.start(ZERO))
    result = session.aggregate([Reply(u.client_id, u.state, 10) for u in five()], step)
    assert (seen, optimizer) == (pytest.approx(handed), {"steps": 1})
    assert (result.state["w"].item(), result.metrics["fedsafe-flagged"]) == (3.5, 1)
