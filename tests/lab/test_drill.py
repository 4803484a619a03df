import json

import pytest

from fedsafe_plugins import ConfigError, Guard, Host
from small_rounds import ZERO, five, judge

FLIP_E = {"attack": {"name": "sign-flip", "boost": 20}, "clients": ["e"]}


def test_a_drill_replaces_updates_loudly_and_is_logged(tmp_path, caplog):
    outcome = judge({"defenses": [], "drill": FLIP_E}, five(e=3))
    assert outcome.state["w"].item() == pytest.approx((14 - 60) / 5)
    assert caplog.text.count("DRILL") == 2
    judge({"drill": FLIP_E, "output_dir": tmp_path}, five(e=3))
    verdicts = json.loads((tmp_path / "rounds.jsonl").read_text())["verdicts"]
    assert [(id_, v["flagged"]) for id_, v in verdicts.items() if "drilled" in v] == [("e", True)]


def test_in_monitor_mode_a_drill_leaves_the_model_alone():
    outcome = judge({"drill": FLIP_E, "mode": "monitor"}, five(e=3))
    assert outcome.flagged == ["e"]
    assert outcome.state["w"].item() == pytest.approx(17 / 5)


def test_drawn_clients_stay_the_same_and_wait_for_the_attacks_start():
    guard = Guard.from_config({"drill": {"attack": {"name": "ipma", "start": 2}, "count": 2}})
    outcomes = [guard.run_round(ZERO, five()) for _ in range(3)]
    drilled = [[id_ for id_, v in outcome.verdicts.items() if v.drilled] for outcome in outcomes]
    assert list(map(len, drilled)) == [0, 2, 2]
    assert drilled[1] == drilled[2]


def test_a_deployment_and_an_attack_on_data_are_refused():
    with pytest.raises(ConfigError, match="real clients"):
        Guard.from_config({"drill": "ipma"}).attach(Host(deployed=True))
    with pytest.raises(ConfigError, match="needs the clients' data"):
        Guard.from_config({"drill": "backdoor"})


def test_a_drill_stops_after_its_last_round():
    guard = Guard.from_config({"drill": {"attack": {"name": "ipma", "stop": 2}, "clients": "e"}})
    drilled = [guard.run_round(ZERO, five()).verdicts["e"].drilled for _ in range(3)]
    assert drilled == [True, True, False]


def test_a_drills_attack_remembers_across_a_restart(tmp_path):
    config = {"defenses": [], "drill": {"attack": "poisonedfl", "clients": "e"}}

    def final(restart):
        guard, state = Guard.from_config(config), ZERO
        for _ in range(4):
            outcome = guard.run_round(state, five())
            state = outcome.state
            if restart:
                guard.save(tmp_path / "saved")
                (guard := Guard.from_config(config)).load(tmp_path / "saved")
        assert outcome.verdicts["e"].drilled
        return state["w"].item()

    assert final(restart=True) == final(restart=False)


@pytest.mark.parametrize(
    "attack",
    [
        {"name": "adaptive", "attack": "ipma"},
        {"name": "pgd", "attack": "ipma"},
        {"name": "false-count", "attack": "tlfa"},
    ],
)
def test_an_attack_that_wraps_another_is_refused_if_either_needs_clients(attack):
    with pytest.raises(ConfigError, match="needs the clients' data"):
        Guard.from_config({"drill": {"attack": attack}})
