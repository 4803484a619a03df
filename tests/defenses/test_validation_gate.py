import math

import pytest
import torch
from safetensors.torch import load_file

from fedsafe_plugins import ClientUpdate, ConfigError, Guard, Host
from small_rounds import ZERO, one_value


def loss(state):
    return abs(state["w"].item() - 10)


def gate(evaluate=loss, output_dir=None, **options):
    defense = {"name": "validation-gate", "evaluate": evaluate, **options}
    return Guard.from_config({"defenses": [defense], "output_dir": output_dir})


def play(guard, values, state=ZERO):
    return guard.run_round(state, [one_value(str(i), x) for i, x in enumerate(values)])


@pytest.mark.parametrize(
    ("values", "flagged", "result"),
    [
        ((2, 4), [], 3),
        ((2, -3), [], -0.5),
        ((2, -30), ["1"], 2),
        ((90, 2), ["0"], 2),
        ((-20, 2, -20, -20, 4), ["0", "2", "3"], 3),
    ],
)
def test_those_who_make_the_model_markedly_worse_are_left_out(values, flagged, result):
    for guard in (gate(), gate(lambda state: -loss(state), higher_is_better=True)):
        outcome = play(guard, values)
        assert outcome.flagged == flagged
        assert outcome.state["w"].item() == pytest.approx(result)


@pytest.mark.parametrize(("values", "flagged"), [((-4, -5), []), ((-4, -90), ["1"]), ((-4,), [])])
def test_if_nobody_passes_the_round_is_skipped(values, flagged):
    outcome = play(gate(), values)
    assert outcome.skipped
    assert outcome.flagged == flagged
    assert "from 10 to" in outcome.skip_reason


def test_small_harms_do_not_add_up():
    guard, state = gate(), ZERO
    for _ in range(20):
        state = play(guard, [state["w"] - 0.3] * 2, state).state
    assert loss(state) <= 11


def test_a_model_that_evaluates_to_nan_is_the_worst():
    assert play(gate(lambda s: loss(s) if s["w"] < 20 else math.nan), (2, 90)).flagged == ["1"]


def test_the_last_good_models_are_kept(tmp_path):
    guard, state = gate(output_dir=tmp_path, keep=2), ZERO
    for value in (1, 2, 3, 4):
        state = play(guard, [value] * 2, state).state
    kept = {path.name: load_file(path)["w"] for path in (tmp_path / "good-models").iterdir()}
    assert kept == {"round-000002.safetensors": 2, "round-000003.safetensors": 3}


@pytest.mark.parametrize(
    ("evaluate", "message"),
    [(lambda _: (1, 2), "one number"), (lambda _: math.nan, "initial"), ("no.such:thing", "no")],
)
def test_a_wrong_function_is_named(evaluate, message):
    with pytest.raises(ConfigError, match=message):
        play(gate(evaluate), (1, 2))


def test_it_checks_the_result_of_the_listed_rule():
    # The mean of these would pass. Their median doesn't.
    guard = Guard.from_config([{"name": "validation-gate", "evaluate": loss}, "median"])
    assert loss(play(guard, (30, -8, -8)).state) <= 11


def test_it_checks_excluded_tensors_too():
    defense = {"name": "validation-gate", "evaluate": lambda state: loss(state) + state["b"].abs()}
    guard = Guard.from_config({"defenses": [defense], "exclude": "b"})
    replies = [
        ClientUpdate(id_, {"w": torch.ones(1), "b": torch.tensor(b)}, 1)
        for id_, b in (("a", 0.1), ("b", 90.0))
    ]
    assert guard.run_round({**ZERO, "b": torch.tensor(0.0)}, replies).state["b"] < 1


def test_a_server_step_that_overshoots_gives_way_to_the_aggregate():
    guard = gate()
    guard.attach(Host(commits=True))
    assert play(guard, (2, 4)).flagged == []
    assert guard.commit({"w": torch.tensor([300.0])})["w"] == 3
