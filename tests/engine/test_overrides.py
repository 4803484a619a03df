"""Block and trust lists, stable names, and the bound on history."""

import gc
import json
import math
import os
import tracemalloc
from dataclasses import replace

import pytest
import torch

from fedsafe_plugins import (
    ClientUpdate,
    ConfigError,
    Guard,
    Host,
    Needs,
    NoUpdate,
    Plugin,
    Score,
    hookimpl,
    unpack,
)
from small_rounds import ZERO, five, judge, one_value, random_round


class Grudge(Plugin):
    """Never forgives a change over 50."""

    @hookimpl
    def score_clients(self, changes, memory):
        for id_, norm in zip(changes.ids, changes.norms, strict=True):
            memory.clients[id_]["bad"] = memory.clients[id_].get("bad") or bool(norm > 50)
        return {id_: Score(float(not memory.clients[id_]["bad"])) for id_ in changes.ids}


def edit(path, text):
    modified = path.stat().st_mtime_ns
    path.write_text(text)
    os.utime(path, ns=(modified + 10**9,) * 2)


def test_a_blocked_client_is_left_out_before_any_defense_sees_it():
    outcome = judge({"defenses": "median", "block": "d, e"}, five())
    assert outcome.state["w"] == 2
    assert outcome.flagged == ["d", "e"]
    assert outcome.verdicts["e"].reasons == ("operator: blocked",)
    assert "blocked" in judge({"block": list("abcde")}, five()).skip_reason


def test_in_monitor_mode_a_block_changes_nothing():
    outcome = judge({"defenses": [], "block": ["e"], "mode": "monitor"}, five())
    assert outcome.flagged == ["e"]
    assert outcome.state["w"].item() == pytest.approx(22.8)


def test_trust_overrules_defenses_but_not_screening():
    config = {"defenses": [Grudge()], "trust": ["e"]}
    outcome = judge(config, five())
    assert outcome.state["w"].item() == pytest.approx(22.8)
    assert outcome.verdicts["e"].scores["grudge"].weight == 0
    assert "overrules" in outcome.verdicts["e"].reasons[-1]
    assert judge(config, five(math.nan)).flagged == ["e"]


def test_history_follows_a_name_and_an_impostor_gets_none_of_it(tmp_path):
    names = {1: "north", 2: "north", 3: "south"}
    config = {"defenses": [Grudge()], "names": names, "trust": "south", "output_dir": tmp_path}
    guard = Guard.from_config(config)
    assert guard.run_round(ZERO, [one_value("1", 99), one_value("3", 1)]).flagged == ["1"]
    replies = [NoUpdate("1", "lost", "gone"), one_value("2", 1), one_value("3", 1)]
    outcome = guard.run_round(ZERO, [*replies, one_value("north", 3), one_value("south", 99)])
    assert outcome.flagged == ["2", "south"]
    assert outcome.verdicts["1"].status == "lost"
    assert [u.client_id for u in outcome.survivors] == list(outcome.shares) == ["north", "3"]
    logged = json.loads((tmp_path / "rounds.jsonl").read_text().splitlines()[-1])["verdicts"]
    assert (logged["north"]["connection"], logged["north"]["flagged"]) == ("2", True)


def test_one_client_on_two_connections_does_not_count_twice():
    config = {"defenses": [], "names": {"a": "x", "b": "x"}}
    assert judge(config, five()).flagged == ["a", "b"]


def test_a_new_id_is_trusted_no_more_than_a_known_honest_one():
    guard = Guard.from_config("auto")
    state, updates = random_round(9, [(40, 30)])
    guard.run_round(state, updates[:8])
    verdicts = guard.run_round(state, updates).verdicts
    assert verdicts["c08"].weight <= min(verdicts[f"c0{i}"].weight for i in range(8))


def test_questions_reach_the_connection_behind_a_name():
    class Asks(Plugin):
        @property
        def needs(self):
            return Needs(exchange=True)

        @hookimpl
        def score_clients(self, round, changes):
            answers = round.ask_clients(dict.fromkeys(changes.ids, 0))
            return {name: Score(1, f"{name} {answers[name]['id']}") for name in answers}

    guard = Guard.from_config({"defenses": [Asks()], "names": {7: "north"}})
    guard.attach(Host(ask_clients=lambda asked: {i: {"id": torch.tensor(int(i))} for i in asked}))
    assert guard.run_round(ZERO, [one_value("7", 1)]).verdicts["7"].reasons == ("asks: north 7",)


def test_the_lists_follow_the_file_and_outlast_a_bad_edit(tmp_path, caplog):
    path = tmp_path / "guard.yaml"
    path.write_text("defenses: []\nblock:\n")
    guard = Guard.from_config(path)
    replies = [one_value(id_, 1) for id_ in ("8", "010", "x")]
    assert not guard.run_round(ZERO, replies).flagged
    for text in ("block: [010]", "block: [", "blok: []", "block: [no]"):
        edit(path, f"defenses: []\n{text}")
        assert guard.run_round(ZERO, replies).flagged == ["010"]
    assert caplog.text.count("keeping the earlier lists") == 3


def test_naming_a_client_during_the_run_keeps_its_history():
    guard = Guard.from_config([Grudge()])
    guard.run_round(ZERO, five())
    guard.identities.rename({"e": "east"})
    assert guard.run_round(ZERO, five(e=1)).flagged == ["e"]


def test_a_client_cannot_be_both_blocked_and_trusted():
    with pytest.raises(ConfigError, match="'7' is in both"):
        Guard.from_config({"block": [7], "trust": ["7"]})


def test_an_overlong_id_is_rejected_and_not_stored(tmp_path):
    long = "x" * 1_000_000
    outcome = judge({"defenses": [], "output_dir": tmp_path}, [*five(), one_value(long, 1)])
    assert outcome.flagged == [long]
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 5000


def test_history_is_bounded_and_keeps_the_distrusted_longest(tmp_path):
    guard = Guard.from_config({"defenses": [Grudge()], "max_clients": 500})
    guard.run_round(ZERO, five())
    update = one_value("", 1)
    for start in range(0, 100_000, 1000):
        guard.run_round(ZERO, [replace(update, client_id=str(start + i)) for i in range(1000)])
    guard.save(tmp_path / "state")
    assert len(unpack((tmp_path / "state").read_bytes())["memories"]["grudge"]["clients"]) == 500
    assert guard.run_round(ZERO, five(e=1)).flagged == ["e"]


def test_memory_is_flat_over_a_thousand_rounds(caplog):
    caplog.set_level("ERROR", "fedsafe")
    guard, (state, updates) = Guard.from_config("auto"), random_round(5)

    def held_after(rounds):
        for _ in range(rounds):
            guard.run_round(state, updates)
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
        return len(tensors), sum(x.untyped_storage().nbytes() for x in tensors if not x.is_sparse)

    early = held_after(100)
    assert held_after(800) == early
    tracemalloc.start()
    try:
        held_after(50)
        before = tracemalloc.get_traced_memory()[0]
        held_after(50)
        assert tracemalloc.get_traced_memory()[0] - before < 20_000
    finally:
        tracemalloc.stop()


def test_no_round_keeps_an_update_alive():
    guard, state = Guard.from_config("auto"), {"w": torch.zeros(1_000_000)}
    for _ in range(3):
        guard.run_round(state, [ClientUpdate(i, {"w": torch.randn(1_000_000)}, 1) for i in "abcde"])
    gc.collect()
    large = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == (1_000_000,)]
    assert len(large) == 2  # The state above, and the model that the last round gave.
