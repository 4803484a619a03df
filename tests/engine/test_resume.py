import errno
import json
import shutil
import subprocess
import sys

import pytest
import torch

from fedsafe_plugins import ClientUpdate, ConfigError, FedSafeError, Guard, Host
from fedsafe_plugins.storage.model_files import write_model

START = {"w": torch.zeros(4, 6), "steps": torch.tensor(0)}


def replies(state, number):
    generator = torch.Generator().manual_seed(number)
    steps = torch.randn(6, 4, 6, generator=generator) * torch.tensor([1] * 5 + [30])[:, None, None]
    return [
        ClientUpdate(str(i), {"w": state["w"] + step, "steps": state["steps"] + 1}, 10)
        for i, step in enumerate(steps)
    ]


def train(folder, until, **settings):
    config = {"defenses": "auto,centered-clip", "output_dir": folder, "resume": True} | settings
    guard = Guard.from_config(config)
    state = guard.initial_state(START)
    for number in range(guard.rounds + 1, until + 1):
        state = guard.run_round(state, replies(state, number)).state
    guard.finish()
    return state


def logged(folder):
    lines = (folder / "rounds.jsonl").read_text().splitlines()
    return [(record["round"], record["verdicts"]) for record in map(json.loads, lines)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_unbroken(folder, until):
    reference = folder.with_name("reference")
    torch.testing.assert_close(train(folder, until), train(reference, until), rtol=0, atol=0)
    assert logged(folder) == logged(reference)


@pytest.fixture
def folder(tmp_path):
    train(tmp_path / "run", 2)
    return tmp_path / "run"


def test_a_resumed_run_equals_an_unbroken_one(folder):
    assert_unbroken(folder, 4)


@pytest.mark.parametrize("left", ['{"round": 3}\n', '{"rou'])
def test_a_round_that_was_logged_and_not_saved_is_redone_once(folder, left):
    with open(folder / "rounds.jsonl", "a") as log:
        log.write(left)
    (folder / ".writing-x").mkdir()
    assert_unbroken(folder, 4)
    assert not (folder / ".writing-x").exists()


def test_a_crash_before_the_first_save_starts_afresh(tmp_path):
    guard = Guard.from_config({"output_dir": tmp_path / "run"})
    guard.attach(Host(commits=True))
    guard.run_round(START, replies(START, 9))
    assert_unbroken(tmp_path / "run", 2)


def test_a_run_may_move_and_go_from_monitoring_to_enforcing(tmp_path):
    train(tmp_path / "a", 2, mode="monitor")
    shutil.move(tmp_path / "a", tmp_path / "b")
    train(tmp_path / "b", 3, block=["0"])
    assert [number for number, _ in logged(tmp_path / "b")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resume": False}, "another run's log"),
        ({"defenses": "median"}, "saved with defenses"),
        ({"defenses": ["auto", {"name": "centered-clip", "radius": 9}]}, "centered-clip.radius"),
        ({"seed": 1}, "seed = 0"),
    ],
)
def test_another_run_inherits_nothing_and_overwrites_nothing(folder, settings, message):
    before = contents(folder)
    with pytest.raises(ConfigError, match=message):
        train(folder, 4, **settings)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("state.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut off"),
        ("state.safetensors", lambda path: path.unlink(), "no state.safetensors"),
        ("rounds.jsonl", lambda path: path.write_bytes(path.read_bytes()[:-9]), "lost rounds"),
    ],
)
def test_a_damaged_folder_is_an_error_not_a_fresh_start(folder, name, damage, message):
    damage(folder / name)
    before = contents(folder)
    with pytest.raises(FedSafeError, match=message):
        train(folder, 4)
    assert contents(folder) == before


def test_history_is_not_attached_to_another_model(folder):
    config = {"defenses": "auto,centered-clip", "output_dir": folder, "resume": True}
    with pytest.raises(ConfigError, match=r"another model.*'w'"):
        Guard.from_config(config).initial_state({**START, "w": torch.zeros(3)})
    with pytest.raises(ConfigError, match="initial_state"):
        Guard.from_config(config).run_round(START, replies(START, 3))


@pytest.mark.parametrize("writes", [0, 1])
def test_a_full_disk_is_named_and_loses_nothing(folder, monkeypatch, writes):
    allowed = iter(range(writes))

    def fsync(_):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fsync)
        with pytest.raises(FedSafeError, match="No space left"):
            train(folder, 4)
    assert_unbroken(folder, 4)


def test_a_second_server_is_kept_out_until_the_first_dies(folder):
    code = "import filelock, sys; (x := filelock.FileLock(sys.argv[1])).acquire(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code, folder / ".lock"], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(ConfigError, match="Another server"):
            train(folder, 4)
        first.kill()
    assert_unbroken(folder, 4)


def test_in_one_process_the_older_guard_is_stopped(tmp_path):
    older = Guard.from_config({"defenses": "auto,centered-clip", "output_dir": tmp_path})
    state = older.run_round(START, replies(START, 1)).state
    train(tmp_path, 3)
    with pytest.raises(FedSafeError, match="its own output_dir"):
        older.run_round(state, replies(state, 2))
    assert [number for number, _ in logged(tmp_path)] == [1, 2, 3]


def test_a_new_run_can_start_from_a_kept_model(tmp_path):
    kept = {"w": torch.ones(4, 6), "steps": torch.tensor(7)}
    write_model(tmp_path / "kept.safetensors", kept)
    guard = Guard.from_config({"start_from": tmp_path / "kept.safetensors"})
    torch.testing.assert_close(guard.initial_state(START), kept)
    with pytest.raises(ConfigError, match="Can't read the model"):
        Guard.from_config({"start_from": tmp_path / "none"}).initial_state(START)


def test_resume_needs_a_folder():
    with pytest.raises(ConfigError, match="resume needs output_dir"):
        Guard.from_config({"resume": True})
