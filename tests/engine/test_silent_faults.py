"""Set-ups and settings that would give a wrong result, or none, with nothing said."""

import logging
import os

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fedsafe_plugins import (
    ClientUpdate,
    ConfigError,
    FedSafeError,
    Guard,
    Host,
    NoUpdate,
    Plugin,
    hookimpl,
)
from small_rounds import ZERO, five, judge, one_value

MODEL = {"w": torch.ones(32)}
STEPS = [ClientUpdate(str(i), {"w": torch.full((32,), i / 100)}, 1) for i in (1, 2, 6)]


def test_differences_are_refused_until_the_setting_says_so():
    with pytest.raises(ConfigError, match="clients_send"):
        judge("median", STEPS, MODEL)


@pytest.mark.parametrize(
    ("form", "expected"), [("differences", 1.02), ("gradients", 0.98), ("weights", 0.02)]
)
def test_clients_send_says_how_to_read_a_reply(form, expected):
    outcome = judge({"defenses": "median", "clients_send": form}, STEPS, MODEL)
    assert outcome.state["w"][0].item() == pytest.approx(expected, abs=1e-6)


def test_one_client_cannot_fake_the_refusal():
    honest = [ClientUpdate(id_, {"w": MODEL["w"] + 0.1}, 1) for id_ in "ab"]
    assert not judge("median", [*honest, STEPS[0]], MODEL).skipped


@pytest.mark.parametrize("read", [nn.Module.state_dict, lambda x: dict(x.named_parameters())])
def test_replies_that_are_one_live_model_are_refused(read):
    model = nn.Linear(1, 1)
    with pytest.raises(ConfigError, match="copy"):
        judge("auto", [ClientUpdate(id_, read(model), 1) for id_ in "abc"], read(model))


@pytest.mark.parametrize("setting", ["block", "trust"])
def test_an_entry_that_matches_nobody_is_reported_once_with_the_nearest_name(setting, caplog):
    guard = Guard.from_config({"defenses": [], setting: ["North", "south"]})
    for _ in range(3):
        judge(guard, [one_value("north", 1), one_value("south", 2), one_value("east", 3)])
    [warning] = [x.message for x in caplog.records if "matches no" in x.message]
    assert f"'North' in {setting}" in warning
    assert "Did you mean 'north'?" in warning


def test_an_edit_that_cannot_be_applied_needs_a_restart(tmp_path, caplog):
    path = tmp_path / "guard.yaml"
    path.write_text("defenses: median\n")
    judge(guard := Guard.from_config(path), five())
    path.write_text("defenses: median\nmode: monitor\nblock: [a]\n")
    os.utime(path, (1, 1))
    outcome = judge(guard, five())
    assert (outcome.enforced, outcome.flagged) == (True, ["a"])
    assert any("mode" in line and "restart" in line for line in caplog.messages)


def test_a_drill_that_attacked_nobody_fails():
    guard = Guard.from_config({"drill": {"attack": "sign-flip", "clients": ["nobody"]}})
    judge(guard, five(8))
    with pytest.raises(FedSafeError, match="attacked nobody"):
        guard.finish()


def test_a_run_that_skipped_most_rounds_fails():
    guard = Guard.from_config([])
    for replies in [five(), *[[NoUpdate("a", "lost", "timeout")]] * 30]:
        judge(guard, replies)
    with pytest.raises(FedSafeError, match="30 of"):
        guard.finish()


def test_a_loop_that_ignores_start_from_is_refused(tmp_path):
    save_file({"w": torch.ones(1)}, path := tmp_path / "start.safetensors")
    with pytest.raises(ConfigError, match="initial_state"):
        judge({"start_from": path}, five())


def test_a_deployment_draws_its_seed_and_saves_it(tmp_path):
    draws = []

    class Draws(Plugin):
        @hookimpl
        def score_clients(self, round):
            draws.append(torch.rand(1, generator=round.generator).item())

    def run(folder, rounds, **settings):
        config = {"defenses": [Draws()], "output_dir": tmp_path / folder, "resume": True}
        guard = Guard.from_config(config | settings)
        guard.attach(Host(deployed=True))
        state = guard.initial_state(ZERO)
        for _ in range(rounds):
            state = guard.run_round(state, five()).state
        guard.finish()
        return draws[-1]

    assert run("a", 1) != run("b", 1)
    assert run("c", 1, seed=0) == run("d", 1, seed=0)
    os.mkdir(tmp_path / "copy")
    for name in ("state.safetensors", "rounds.jsonl"):
        (tmp_path / "copy" / name).write_bytes((tmp_path / "a" / name).read_bytes())
    assert run("a", 1) == run("copy", 1)


@pytest.mark.parametrize("mode", ["enforce", "monitor"])
def test_an_observers_error_is_only_logged(mode, caplog):
    config = {"defenses": [], "mode": mode, "observers": [lambda record: 1 / 0]}
    assert judge(config, five(6)).state["w"].item() == pytest.approx(4)
    assert any(x.levelno == logging.ERROR and "division" in x.message for x in caplog.records)


@pytest.mark.parametrize("name", ["2027-01-04", "2027"])
def test_a_folder_may_be_named_like_a_date_or_a_number(name, tmp_path):
    (tmp_path / "guard.yaml").write_text(f"output_dir: {name}\n")
    assert Guard.from_config(tmp_path / "guard.yaml").config.output_dir == tmp_path / name


def test_only_the_main_process_writes(tmp_path):
    guards = [Guard.from_config({"defenses": "median", "output_dir": tmp_path}) for _ in range(2)]
    for rank, guard in enumerate(guards):
        guard.attach(Host(is_main_process=rank == 0))
        assert judge(guard, five()).state["w"].item() == 4
    assert len((tmp_path / "rounds.jsonl").read_text().splitlines()) == 1
