"""Apps as people write them: subclasses, custom servers, and no change to the code."""

import sys
import textwrap

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import Parameters
from flwr.server import LegacyContext, Server, ServerConfig, SimpleClientManager
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp.strategy import FedAvg, Strategy

from fedsafe_flower import defend, serverapp
from fedsafe_plugins import ConfigError, FedSafeError, Guard, Plugin, hookimpl
from flower_apis import APIS, START, Node, Watch, nodes, same
from flower_local import context_of

message_api, older = APIS["message"], APIS["older"]
NAN = Node(lambda arrays: [x * np.nan for x in arrays])


class Checkpointing(FedAvg):
    def set_folder(self, folder):
        self.folder = folder

    def start(self, grid, initial_arrays, num_rounds):
        self.saved, arrays = [], initial_arrays
        for number in range(1, num_rounds + 1):
            messages = self.configure_train(number, arrays, ConfigRecord(), grid)
            arrays, _ = self.aggregate_train(number, grid.send_and_receive(messages))
            self.saved.append((self.folder, arrays))
        return arrays


def test_a_subclass_keeps_its_start_setters_and_attributes():
    strategy = defend(Checkpointing(), "median")
    strategy.set_folder("runs")
    strategy.fraction_train = 0.5
    grid = message_api.grid(nodes(n1=NAN))
    final = strategy.start(grid, ArrayRecord(list(START)), num_rounds=2)
    assert type(strategy) is Checkpointing
    assert [folder for folder, _ in strategy.saved] == ["runs", "runs"]
    assert len(grid.sent) == 8
    assert np.isfinite(final.to_numpy_ndarrays()[0]).all()


def test_a_start_that_goes_round_the_guard_is_an_error():
    class Bypassing(FedAvg):
        def start(self, grid, initial_arrays, num_rounds):
            messages = super().configure_train(1, initial_arrays, ConfigRecord(), grid)
            super().aggregate_train(1, grid.send_and_receive(messages))

    with pytest.raises(FedSafeError, match="no round guarded"):
        message_api.run(defend(Bypassing(), []), nodes())


def test_a_strategy_from_scratch_needs_no_counts():
    class Last(Strategy):
        configure_train, configure_evaluate = FedAvg().configure_train, FedAvg().configure_evaluate
        summary = FedAvg().summary

        def aggregate_train(self, server_round, replies):
            return replies[-1].content["arrays"], None

        def aggregate_evaluate(self, server_round, replies):
            return MetricRecord({"replies": len(replies)})

    def uncounted(node):
        def handle(msg, context):
            reply = message_api.client(node)(msg, context)
            del reply.content["metrics"]
            return reply

        return handle

    result = message_api.run(defend(Last(), []), {1: uncounted(Node()), 2: uncounted(NAN)})
    assert same(result, message_api.run(Last(), {1: Node(), 2: lambda *_: None}))
    assert result.evaluate == {"replies": 2}


def test_the_metrics_function_sees_each_survivor_once_a_round(api):
    seen = []

    def summarise(reports, *key):
        seen.append(len(reports))
        return MetricRecord() if key else {}

    option = {"message": "train_metrics_aggr_fn", "older": "fit_metrics_aggregation_fn"}[api.name]
    for kind in ("FedAvg", "FedAdam"):
        api.run(defend(api.strategy(kind, **{option: summarise}), "median"), nodes(n1=NAN))
    assert seen == [7] * 6


def test_a_strategy_inside_a_custom_server():
    class Counting(Server):
        rounds = 0

        def fit_round(self, server_round, timeout):
            self.rounds += 1
            return super().fit_round(server_round, timeout)

    server = Counting(client_manager=SimpleClientManager(), strategy=older.strategy())
    assert defend(server, []) is server
    assert older.run(server, nodes(n1=NAN)).train["fedsafe-flagged"] == 1
    assert server.rounds == 3


def test_a_workflow_that_applies_no_round_is_an_error():
    context = LegacyContext(context_of(0), ServerConfig(2), defend(older.strategy(), []))
    with pytest.raises(FedSafeError, match="All 2 rounds were skipped"):
        DefaultWorkflow()(older.grid({1: NAN, 2: NAN}), context)


class FromZero(Plugin):
    @hookimpl
    def initial_state(self, global_state):
        return {key: tensor * 0 for key, tensor in global_state.items()}


@pytest.mark.parametrize("kind", ["FedAvg", "FedYogi"])
def test_a_defense_chooses_the_start(api, kind):
    zeros = [np.zeros_like(x) for x in START]
    expected = api.run(api.strategy(kind, zeros), nodes(), zeros)
    assert same(api.run(defend(api.strategy(kind), [FromZero()]), nodes()), expected)


def test_the_older_apis_arrays_can_be_named():
    watch = Watch()
    older.run(defend(older.strategy(), [watch], names=["weight", "bias"]), nodes(n1=NAN))
    assert "'weight' holds NaN" in watch.outcomes[0].verdicts["1"].reasons[0]
    with pytest.raises(ConfigError, match="1 names for 2 arrays"):
        older.run(defend(older.strategy(), [], names=["weight"]), nodes())


@pytest.mark.parametrize("kind", ["FedXgbBagging", "FedXgbCyclic", "FedXgbNnAvg", "FedAvgAndroid"])
def test_trees_and_raw_bytes_are_refused_by_name(api, kind):
    if not hasattr(api.module, kind):
        pytest.skip("not in this API")
    with pytest.raises(ConfigError, match=f"{kind} exchanges trees or raw bytes"):
        defend(getattr(api.module, kind)(), [])


def test_a_global_model_of_raw_bytes_is_refused():
    strategy = older.strategy(initial_parameters=Parameters([b"{}"], "raw"))
    with pytest.raises(ConfigError, match="Raw bytes"):
        older.run(defend(strategy, []), nodes())


def test_misuse_is_named():
    with pytest.raises(ConfigError, match="already defended"):
        defend(defend(FedAvg(), []), "median")
    with pytest.raises(ConfigError, match=r"such as FedAvg\(\)"):
        defend(FedAvg, [])
    with pytest.raises(ConfigError, match="a second exchange"):
        defend(older.strategy(), "flshield")
    guard = Guard.from_config([])
    assert defend(FedAvg(), guard).fedsafe_guard is guard


APPS = {
    "message": """
        app = ServerApp()

        @app.main()
        def main(grid, context):
            class Local(FedAvg):
                def start(self, *args):
                    return super().start(*args)

            private = DifferentialPrivacyServerSideFixedClipping(FedAvg(), 0, 9, 8)
            for strategy in (Local(), private):
                result = strategy.start(grid, ArrayRecord(list(START)), 1)
                models.append(result.arrays.to_numpy_ndarrays())
        """,
    "older": """
        def server_fn(context):
            strategy = APIS["older"].strategy(evaluate_fn=lambda _, x, __: models.append(x))
            server = Server(client_manager=SimpleClientManager(), strategy=strategy)
            return ServerAppComponents(server=server, config=ServerConfig(2))

        app = ServerApp(server_fn=server_fn)
        """,
    "no strategy": """
        app = ServerApp()
        app.main()(lambda grid, context: None)
        """,
}
IMPORTS = """
from flower_apis import APIS, START
from flwr.app import ArrayRecord
from flwr.server import Server, ServerApp, ServerAppComponents, ServerConfig, SimpleClientManager
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

models = []
"""


@pytest.fixture
def run_app(tmp_path, monkeypatch):
    def run(kind, run_config):
        (tmp_path / "their_app").mkdir()
        (tmp_path / "their_app/server.py").write_text(IMPORTS + textwrap.dedent(APPS[kind]))
        monkeypatch.syspath_prepend(tmp_path)
        context = context_of(0, {"fedsafe-serverapp": "their_app.server:app", **run_config})
        serverapp.app(APIS.get(kind, older).grid(nodes(n1=NAN)), context)
        return sys.modules["their_app.server"].models

    yield run
    sys.modules.pop("their_app", None)
    sys.modules.pop("their_app.server", None)
    assert "__getattribute__" not in vars(Strategy)


def test_an_unchanged_app_is_defended_by_a_file_that_came_with_it(api, run_app, tmp_path):
    (tmp_path / "guard.yaml").write_text("{defenses: [], output_dir: log}")
    models = run_app(api.name, {"fedsafe": "guard.yaml"})
    assert len(models) >= 2
    assert all(np.isfinite(model[0]).all() for model in models)
    assert len((tmp_path / "log/rounds.jsonl").read_text().splitlines()) == 2


def test_the_run_config_may_hold_a_table(run_app, caplog):
    run_app("older", {"fedsafe.defenses": "median", "fedsafe.mode": "monitor"})
    assert caplog.text.count("fedsafe round 1 (monitor)") == 1


def test_the_table_may_hold_tables(run_app):
    table = {"fedsafe.defenses.name": "trimmed-mean", "fedsafe.defenses.trim": 9}
    with pytest.raises(ConfigError, match="trimmed-mean: trim = 9"):
        run_app("older", table)


def test_an_app_that_guards_no_round_is_an_error(run_app):
    with pytest.raises(FedSafeError, match="no round guarded"):
        run_app("no strategy", {"fedsafe": "median"})


@pytest.mark.parametrize("reference", ["", "their_app.nowhere:app", "fedsafe_flower.serverapp:app"])
def test_a_wrong_reference_names_the_key(run_app, reference):
    with pytest.raises(ConfigError, match="Set fedsafe-serverapp ="):
        run_app("no strategy", {"fedsafe": "median", "fedsafe-serverapp": reference})
