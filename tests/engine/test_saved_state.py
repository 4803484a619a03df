import random

import pytest
import torch

from fedsafe_plugins import ConfigError, FedSafeError, Guard, Plugin, Score, hookimpl, pack, unpack
from fedsafe_plugins.storage.codec import write_file
from small_rounds import ZERO, five


class Remembers(Plugin):
    @hookimpl
    def score_clients(self, round, changes, memory):
        memory.run["luck"] = (
            memory.run.get("luck", 0) + torch.rand((), generator=round.generator).item()
        )
        for i, id_ in enumerate(changes.ids):
            memory.clients[id_]["sum"] = memory.clients[id_].get("sum", 0) + changes.row(i)
        return {
            id_: Score(0.5 + 0.5 / (memory.run["luck"] + memory.clients[id_]["sum"].item()))
            for id_ in changes.ids
        }


def run(guard, rounds):
    return [guard.run_round(ZERO, five()).state["w"].item() for _ in range(rounds)]


def test_a_loaded_guard_goes_on_like_an_unbroken_one(tmp_path):
    config = {"defenses": [Remembers()], "output_dir": tmp_path}
    first, second = Guard.from_config(config), Guard.from_config(config)
    broken = run(first, 2)
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    broken += run(second, 2)
    assert broken == run(Guard.from_config([Remembers()]), 4)
    assert broken != run(Guard.from_config({"defenses": [Remembers()], "seed": 1}), 4)
    assert len((tmp_path / "rounds.jsonl").read_text().splitlines()) == 4


def test_a_state_that_does_not_fit_is_an_error_not_a_fresh_start(tmp_path):
    path = tmp_path / "state"
    guard = Guard.from_config([Remembers()])
    run(guard, 1)
    guard.save(path)
    with pytest.raises(ConfigError, match="remembers"):
        Guard.from_config("median").load(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(FedSafeError, match="cut off"):
        guard.load(path)
    write_file(path, "guard state", 99, {})
    with pytest.raises(FedSafeError, match="Upgrade"):
        guard.load(path)
    write_file(path, "probe", 1, {})
    with pytest.raises(FedSafeError, match="not a guard state"):
        guard.load(path)


def test_values_survive_packing():
    shared = torch.arange(6.0).bfloat16()
    values = {
        "a": [shared, shared.view(2, 3).T],
        "b": {"$tensor": {"x": 1.5}, "c": torch.tensor(3)},
    }
    torch.testing.assert_close(unpack(pack(values)), values)


@pytest.mark.parametrize("key", ["$tensor", "$", "json"])
def test_no_client_id_can_break_the_saved_state(key):
    values = {"clients": {key: {"seen": 1}}}
    assert unpack(pack(values)) == values


def test_damaged_bytes_unpack_or_raise_our_error():
    data, draw, refused = pack({"a": torch.ones(4), "b": [1, "x"]}), random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(data)
        damaged[draw.randrange(len(data))] = draw.randrange(256)
        try:
            assert isinstance(unpack(bytes(damaged)), dict)
        except FedSafeError:
            refused += 1
    assert refused > 250
