import json
import math

import pytest

from fedsafe_plugins import ConfigError, Guard
from small_rounds import ZERO, five


def test_a_callback_and_tensorboard_get_the_logs_figures(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    records = []
    config = {"defenses": [], "observers": [records.append, "tensorboard"], "output_dir": tmp_path}
    guard = Guard.from_config(config)
    for value in (3, math.nan):
        guard.run_round(ZERO, five(value))
    logged = map(json.loads, (tmp_path / "rounds.jsonl").read_text().splitlines())
    assert [r | {"time": 0} for r in records] == [r | {"time": 0} for r in logged]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("fedsafe/flagged")] == [(1, 0), (2, 1)]
    assert [e.value for e in events.Scalars("fedsafe trust/e")] == [1, 0]


def test_observers_leave_the_default_defense_on(capsys):
    guard = Guard.from_config({"observers": [{"name": "callback", "function": "builtins:print"}]})
    assert guard.run_round(ZERO, five()).verdicts["e"].scores.keys() == {"auto", "limit"}
    assert "'round': 1" in capsys.readouterr().out


def test_an_observer_may_not_judge():
    median = Guard.from_config("median").defenses["median"]
    with pytest.raises(ConfigError, match="more than observe"):
        Guard.from_config({"observers": [median]})


def test_every_problem_of_a_config_is_reported_at_once():
    config = {"defenses": "medain,krun", "observers": "tensorbord", "mode": "x", "drill": "imp"}
    with pytest.raises(ConfigError) as raised:
        Guard.from_config(config)
    assert len(str(raised.value).splitlines()) == 5
