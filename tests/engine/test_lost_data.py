"""Stopping, going back and going on lose neither the model nor the log."""

import json
import shutil

import pytest
import torch

from fedsafe_plugins import ClientUpdate, Guard

START = {"w": torch.zeros(3)}


def train(guard, last):
    state = guard.initial_state(START)
    while guard.rounds < last:
        replies = [ClientUpdate(id_, {"w": state["w"] + 1}, 10) for id_ in "abcd"]
        state = guard.run_round(state, replies).state
    return state["w"][0].item()


def run(folder, last, **settings):
    config = {"defenses": "median", "output_dir": folder, "resume": True}
    result = train(guard := Guard.from_config(config | settings), last)
    guard.finish()
    return result


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("saves", [True, False])
def test_the_same_guard_goes_on_from_the_trained_model(saves, tmp_path):
    guard = Guard.from_config({"output_dir": tmp_path if saves else None})
    assert [train(guard, last) for last in (2, 5)] == [2, 5]
    guard.finish()
    assert train(guard, 6) == 6


def test_going_back_to_an_older_state_keeps_the_later_rounds_aside(tmp_path):
    run(folder := tmp_path / "run", 2)
    shutil.copy(folder / "state.safetensors", older := tmp_path / "older")
    for _ in range(2):
        run(folder, 6)
        shutil.copy(older, folder / "state.safetensors")
    assert run(folder, 3) == 3
    assert [x["round"] for x in records(folder / "rounds.jsonl")] == [1, 2, 3]
    aside = [[x["round"] for x in records(path)] for path in folder.glob("rounds.abandoned*")]
    assert aside == [[3, 4, 5, 6]] * 2


def test_a_log_with_windows_line_ends_stays_whole(tmp_path):
    run(tmp_path, 4)
    log = tmp_path / "rounds.jsonl"
    log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n"))
    run(tmp_path, 6)
    assert [x["round"] for x in records(log)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "change", [{"max_examples_ratio": 9}, {"defenses": "norm-clip,median"}, {"mode": "monitor"}]
)
def test_a_changed_setting_is_logged(change, tmp_path, caplog):
    run(tmp_path, 2)
    assert run(tmp_path, 4, **change) == 4
    notes = [x.get("notes", []) for x in records(tmp_path / "rounds.jsonl")]
    assert [len(each) for each in notes] == [0, 0, 1, 0]
    assert next(iter(change)) in notes[2][0]
    assert notes[2][0] in caplog.text


def test_a_new_run_can_start_from_a_saved_state(tmp_path):
    run(tmp_path / "old", 3)
    start = tmp_path / "old/state.safetensors"
    assert run(tmp_path / "new", 1, defenses="auto", start_from=start) == 4
