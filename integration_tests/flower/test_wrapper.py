"""`GuardedStrategy` by itself, and the refusals when a private seam is gone."""

import ast
import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import flwr.server
import flwr.server.workflow
import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAdam, FedAvg

import fedsafe_flower
from fedsafe_flower import GuardedStrategy, _seams, defend
from fedsafe_plugins import ConfigError
from fedsafe_plugins.storage.model_files import write_model
from flower_apis import APIS, START, Node, Watch, nodes, same

api = APIS["message"]
ATTACKED = nodes(n1=Node(lambda arrays: [x - 50 for x in arrays]))


@pytest.mark.parametrize("kind", [FedAvg, FedAdam])
def test_neutral_settings_equal_the_unwrapped_run_and_active_ones_change_it(kind):
    plain = api.run(kind(), ATTACKED)
    assert same(api.run(GuardedStrategy(kind(), []), ATTACKED), plain)
    guarded = api.run(GuardedStrategy(kind(), "median"), ATTACKED)
    assert not same(guarded, plain)
    assert same(guarded, api.run(defend(kind(), "median"), ATTACKED), atol=0)


def test_it_resumes_and_leaves_the_inner_strategy_as_it_is(tmp_path):
    config, inner = {"output_dir": tmp_path, "resume": True}, FedAdam()
    api.run(GuardedStrategy(FedAdam(), config), nodes(), rounds=2)
    resumed = api.run(GuardedStrategy(inner, config), nodes(), rounds=4)
    assert same(resumed, api.run(GuardedStrategy(FedAdam()), nodes(), rounds=4), atol=1e-6)
    assert vars(inner).keys() == vars(FedAdam()).keys()


def test_it_must_be_the_outermost_strategy():
    private = DifferentialPrivacyServerSideFixedClipping(GuardedStrategy(FedAvg(), []), 0.1, 1, 8)
    with pytest.raises(ConfigError, match="outermost"):
        private.start(grid := api.grid(nodes()), ArrayRecord(START), 1)
    assert not grid.sent


def test_it_imports_only_names_that_flower_exports():
    folder, todo, seen = Path(fedsafe_flower.__file__).parent, ["strategy"], set()
    while todo:
        seen.add(name := todo.pop())
        for node in ast.walk(ast.parse((folder / f"{name}.py").read_text())):
            module = getattr(node, "module", "") if isinstance(node, ast.ImportFrom) else ""
            if module.startswith("flwr"):
                assert {x.name for x in node.names} <= set(importlib.import_module(module).__all__)
            elif module.startswith("fedsafe_flower"):
                todo += {module.partition(".")[2] or node.names[0].name} - seen
    assert {"_bundle", "_records", "_traits"} <= seen


def test_a_node_that_the_superlink_reports_as_offline_is_one_lost_client():
    def offline(msg, context):
        reply = Message(Error(5, "Node Unavailable"), reply_to=msg)
        vars(reply.metadata)["_src_node_id"] = 1
        return reply

    watch = Watch()
    api.run(defend(FedAvg(), [watch]), {7: Node(), 8: offline, 9: Node()}, rounds=1)
    verdicts = watch.outcomes[0].verdicts
    assert {id_: x.status for id_, x in verdicts.items()} == {
        "7": "judged",
        "8": "lost",
        "9": "judged",
    }
    assert "Node Unavailable" in verdicts["8"].reasons[0]


@pytest.fixture
def untried():
    for cached in (_seams.try_server_seams, _seams._try_client_seams):
        cached.cache_clear()


@pytest.mark.usefixtures("untried")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda patch: patch.setattr(_seams, "CENTRAL_DP", ["Renamed*"]), "privacy wrapper"),
        (lambda patch: patch.delattr(flwr.server.workflow, "SecAggPlusWorkflow"), "secure agg"),
        (lambda patch: patch.setattr(flwr.server.Server, "fit", lambda self, n: 0), "run's end"),
    ],
)
def test_a_flower_without_a_server_seam_is_refused(monkeypatch, change, message):
    change(monkeypatch)
    with pytest.raises(ConfigError, match=f"can't see .*{message}"):
        defend(FedAvg())


@pytest.mark.usefixtures("untried")
def test_a_flower_that_hides_its_mods_sends_no_evidence(monkeypatch):
    monkeypatch.setattr(ClientApp, "train", lambda *_, **__: lambda function: function)
    with pytest.raises(ConfigError, match="can't see a client's local differential privacy"):
        fedsafe_flower.attach_evidence(RecordDict(), {"x": np.ones(1)})


def test_a_flower_that_hides_its_optimiser_is_refused():
    strategy = FedAdam()
    del strategy.m_t, strategy.v_t
    with pytest.raises(ConfigError, match="hides the state of FedAdam"):
        defend(strategy)


def test_a_deployment_whose_bundle_cannot_be_found_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "path", [x for x in sys.path if "apps" not in Path(x).parts])
    grid = api.grid(nodes())
    grid.run = SimpleNamespace(run_id=1, fab_hash="0123abcd")
    with pytest.raises(ConfigError, match="can't find the app's bundle"):
        defend(FedAvg()).start(grid, ArrayRecord(START), 1)
    assert not grid.sent


def test_start_from_takes_effect_where_no_start_is_called(tmp_path):
    zeros = [np.zeros_like(x) for x in START]
    write_model(path := tmp_path / "start", {str(i): torch.tensor(x) for i, x in enumerate(zeros)})
    config, expected = {"defenses": [], "start_from": path}, api.run(FedAvg(), nodes(), zeros, 1)
    strategy, grid = defend(FedAvg(), config), api.grid(nodes())
    messages = strategy.configure_train(1, ArrayRecord(START), ConfigRecord(), grid)
    arrays, _ = strategy.aggregate_train(1, grid.send_and_receive(messages))
    assert same(SimpleNamespace(arrays=arrays.to_numpy_ndarrays()), expected)

    older = APIS["older"]
    server = flwr.server.Server(client_manager=flwr.server.SimpleClientManager())
    server.strategy = defend(older.strategy(initial_parameters=None), config)

    def from_a_client(**_):
        server.strategy.initialize_parameters(server.client_manager())
        return older.strategy().initial_parameters

    server._get_initial_parameters = from_a_client
    assert same(older.run(server, nodes(), rounds=1), expected)
