import inspect
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedsafe_flower
from fedsafe_plugins import ConfigError, Guard
from flower_apis import START, Node, nodes, same

CLIENTS = nodes(n3=Node(tamper=lambda arrays: [-9 * x for x in arrays]))


def resuming(folder, **more):
    return {"defenses": "foolsgold", "output_dir": folder, "resume": True, **more}


def rounds_in(folder):
    lines = (folder / "rounds.jsonl").read_text().splitlines()
    return [(record["round"], record["verdicts"]) for record in map(json.loads, lines)]


@pytest.mark.parametrize("mode", ["enforce", "monitor"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("FedAvg", {}), ("FedAvgM", {"server_momentum": 0.9}), ("FedAdam", {}), ("FedMedian", {})],
)
def test_a_resumed_run_equals_an_unbroken_one(api, kind, options, mode, tmp_path):
    def run(folder, rounds):
        strategy = api.strategy(kind, **options)
        config = resuming(tmp_path / folder, mode=mode)
        return api.run(fedsafe_flower.defend(strategy, config), CLIENTS, rounds=rounds)

    unbroken = run("unbroken", 4)
    assert not same(run("broken", 2), unbroken)
    assert same(run("broken", 4), unbroken, atol=1e-6)
    assert same(run("broken", 4), unbroken, atol=1e-6)
    assert [number for number, _ in rounds_in(tmp_path / "broken")] == [1, 2, 3, 4]


def test_done_rounds_are_neither_trained_nor_evaluated_again(tmp_path):
    from flwr.app import ArrayRecord

    from flower_apis import APIS

    api, evaluated = APIS["message"], []
    api.run(fedsafe_flower.defend(api.strategy(), resuming(tmp_path)), CLIENTS, rounds=3)
    strategy, grid = fedsafe_flower.defend(api.strategy(), resuming(tmp_path)), api.grid(CLIENTS)
    strategy.start(grid, ArrayRecord(START), 4, evaluate_fn=lambda r, _: evaluated.append(r))
    trained = [m for m in grid.sent if m.metadata.message_type == "train"]
    assert {message.content["config"]["server-round"] for message in trained} == {4}
    assert evaluated == [3, 4]


def test_a_resumed_run_stops_early_by_its_new_rounds_alone(tmp_path):
    from flwr.app import ArrayRecord

    from flower_apis import APIS

    api, losses = APIS["message"], {}
    if "should_stop" not in inspect.signature(api.strategy().start).parameters:
        pytest.skip("this release has no early stopping")

    def should_stop(number, result):
        losses[number] = result.train_metrics_clientapp[number]["train_loss"]
        return number == 4

    api.run(fedsafe_flower.defend(api.strategy(), resuming(tmp_path)), CLIENTS, rounds=2)
    strategy = fedsafe_flower.defend(api.strategy(), resuming(tmp_path))
    strategy.start(api.grid(CLIENTS), ArrayRecord(START), 9, should_stop=should_stop)
    assert list(losses) == [3, 4]
    assert [number for number, _ in rounds_in(tmp_path)] == [1, 2, 3, 4]


def test_history_is_not_attached_to_other_clients_or_another_strategy(api, tmp_path):
    def run(clients, kind="FedAvg", **more):
        strategy = fedsafe_flower.defend(api.strategy(kind), resuming(tmp_path, **more))
        return api.run(strategy, clients, rounds=2 + (clients is not CLIENTS))

    run(CLIENTS)
    strangers = {id_ + 100: node for id_, node in CLIENTS.items()}
    with pytest.raises(ConfigError, match="attach to nobody"):
        run(strangers)
    with pytest.raises(ConfigError, match="FedAvg.*FedAdam"):  # noqa: RUF043
        run(CLIENTS, "FedAdam")
    run(strangers, names={id_ + 100: id_ for id_ in CLIENTS})
    assert rounds_in(tmp_path)[2][1]["3"]["connection"] == "103"


def test_a_drill_is_refused_where_clients_may_be_real(api):
    with pytest.raises(ConfigError, match="real clients"):
        api.run(fedsafe_flower.defend(api.strategy(), {"drill": "ipma"}), nodes())


@pytest.mark.parametrize("kind", ["FedAvg", "FedMedian"])
def test_arrays_that_clients_keep_drop_out_as_they_do_unwrapped(api, kind):
    clients = dict.fromkeys(range(1, 6), Node(tamper=lambda arrays: arrays[:1]))
    guard = Guard.from_config({"defenses": [], "exclude": "1"})
    guarded = api.run(fedsafe_flower.defend(api.strategy(kind), guard), clients)
    assert len(guarded.arrays) == 1
    assert same(guarded, api.run(api.strategy(kind), clients))


@pytest.mark.any_flower
def test_a_server_killed_at_random_moments_always_resumes(tmp_path):
    script = Path(__file__).with_name("killed.py")
    result = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert int(result.stdout) >= 20
    assert rounds_in(tmp_path / "broken") == rounds_in(tmp_path / "unbroken")
    np.testing.assert_array_equal(*(np.load(tmp_path / f"{x}broken.npy") for x in ("", "un")))


def test_a_simulation_is_drilled_and_resumed_under_new_node_ids(tmp_path):
    script = Path(__file__).with_name("simulated_twice.py")
    result = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    (_, first), (_, second) = rounds_in(tmp_path)
    assert {id_: v["share"] for id_, v in first.items()} == {
        i: v["share"] for i, v in second.items()
    }
    assert all(verdict["connection"] != id_ for id_, verdict in second.items())
    assert [v["flagged"] for v in second.values() if "drilled" in v] == [True]
