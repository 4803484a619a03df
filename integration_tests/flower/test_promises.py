"""Set-ups under which a guarded strategy could be wrong, or without effect, and say nothing."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, RecordDict
from safetensors.torch import save_file

from fedsafe_flower import defend
from fedsafe_plugins import ConfigError
from flower_apis import APIS, START, Node, nodes, same

message_api, older = APIS["message"], APIS["older"]
DIFFERENCES = {i: Node(lambda arrays, i=i: [0 * x + i / 100 for x in arrays]) for i in (1, 2, 6)}


class SendsSubModels(message_api.module.FedAvg):
    def configure_train(self, *arguments, **named):
        sent = super().configure_train(*arguments, **named)
        first, *others = sorted(sent, key=lambda message: message.metadata.dst_node_id)
        arrays = ArrayRecord([x[:2] for x in first.content["arrays"].to_numpy_ndarrays()])
        content = RecordDict({**first.content, "arrays": arrays})
        return [Message(content, first.metadata.dst_node_id, "train"), *others]

    def aggregate_train(self, server_round, replies):
        whole = [x for x in replies if len(x.content["arrays"].to_numpy_ndarrays()[0]) == 3]
        return super().aggregate_train(server_round, whole)


class AppliesGradients(message_api.module.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        self.model = arrays.to_numpy_ndarrays()
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        steps = zip(self.model, mean.to_numpy_ndarrays(), strict=True)
        return ArrayRecord([old - 0.5 * gradient for old, gradient in steps]), metrics


def test_sub_models_are_refused_as_a_setup():
    with pytest.raises(ConfigError, match="only a part of the model"):
        message_api.run(defend(SendsSubModels(), "auto"), nodes())


def test_a_strategy_that_takes_gradients_gets_gradients():
    plain = message_api.run(AppliesGradients(), DIFFERENCES)
    config = {"defenses": [], "clients_send": "gradients"}
    assert same(message_api.run(defend(AppliesGradients(), config), DIFFERENCES), plain)
    clients = DIFFERENCES | {7: Node(lambda arrays: [0 * x + 90 for x in arrays])}
    config = {"defenses": "auto", "clients_send": "gradients"}
    assert same(message_api.run(defend(AppliesGradients(), config), clients), plain, atol=0.02)


def test_fedavg_cannot_take_differences(api):
    with pytest.raises(ConfigError, match="would take their mean"):
        api.run(defend(api.strategy(), {"clients_send": "differences"}), DIFFERENCES)


@pytest.mark.parametrize(
    ("strategy", "clients", "config"),
    [
        (SendsSubModels, nodes(), {}),
        (AppliesGradients, DIFFERENCES, {}),
        (lambda: message_api.strategy("FedMedian"), nodes(), {"defenses": "krum"}),
        (message_api.module.FedAvg, nodes(2), {"defenses": "bulyan"}),
        (message_api.module.FedAvg, nodes(), {"defenses": "fedrace,flshield"}),
        (message_api.module.FedAvg, nodes(n1=Node(lambda x: [a * np.nan for a in x])), {}),
    ],
)
def test_monitor_mode_runs_what_enforcing_would_refuse(strategy, clients, config):
    plain = message_api.run(strategy(), clients, rounds=6)
    watched = message_api.run(defend(strategy(), config | {"mode": "monitor"}), clients, rounds=6)
    np.testing.assert_equal(watched.arrays, plain.arrays)
    assert watched.evaluate == plain.evaluate


def test_a_blocked_clients_evaluation_is_left_out(api):
    clients = nodes(n8=Node(evaluation={"score": 0.0}))
    assert api.run(defend(api.strategy(), []), clients).evaluate["score"] < 0.5
    blocking = defend(api.strategy(), {"defenses": [], "block": [8]})
    assert api.run(blocking, clients).evaluate["score"] == pytest.approx(0.5)


def test_start_from_applies_without_initial_parameters(tmp_path):
    start = [x + 5 for x in START]
    save_file({str(i): torch.tensor(x) for i, x in enumerate(start)}, tmp_path / "start")
    strategy = older.strategy(initial_parameters=None)
    # The older API then asks a client for the first model.
    strategy = defend(strategy, {"defenses": [], "start_from": tmp_path / "start"})
    with pytest.MonkeyPatch.context() as patch:
        asked = older.strategy().initial_parameters
        patch.setattr("flwr.server.Server._get_initial_parameters", lambda *_, **__: asked)
        result = older.run(strategy, nodes())
    assert same(result, older.run(older.strategy(start=start), nodes()))


@pytest.mark.parametrize("kind", ["FedAdam", "FedYogi", "FedAdagrad"])
def test_an_adaptive_server_keeps_variances_positive(api, kind):
    start = [np.full(4, x, np.float32) for x in (1, 0, 0, 0.05)] + [np.array([0])]

    class Shrinks(Node):
        def train(self, node_id, arrays):
            self.tamper = lambda _: [*arrays[:3], np.full(4, 0.01, np.float32), np.array([1])]
            return super().train(node_id, START)

    clients = {i: Shrinks() for i in range(1, 4)}

    def variance(wrap):
        strategy = wrap(api.strategy(kind, start, eta=0.5))
        return api.run(strategy, clients, start, rounds=1).arrays[3].min()

    assert variance(lambda strategy: strategy) < 0
    assert variance(lambda strategy: defend(strategy, [])) == pytest.approx(0.01)


class Steps(Node):
    """Adds `tamper`'s changes to what it was sent, in any dtype."""

    def train(self, node_id, arrays):
        return Node(lambda _: self.tamper(arrays)).train(node_id, START)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_server_step_that_overflows_float16_costs_one_round():
    start, steps = [np.ones(64, np.float16)], iter([5000, 0.1, 0.1])
    clients = {i: Steps(lambda x: [x[0] + np.float16(0.1)]) for i in range(1, 4)}
    clients[4] = Steps(lambda x: [x[0] + np.float16(next(steps)) * (np.arange(64) == 0)])
    result = message_api.run(defend(message_api.strategy("FedYogi"), []), clients, start)
    assert np.isfinite(result.arrays[0]).all()
    assert result.arrays[0].min() > 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_excluded_tensor_that_starts_infinite_outlasts_a_server_optimiser(api):
    start = [START[0], np.array([np.inf], np.float32)]
    clients = {i: Steps(lambda x: [x[0] + 0.1, -np.ones(1, np.float32)]) for i in range(1, 4)}
    strategy = defend(api.strategy("FedAdam", start), {"defenses": [], "exclude": "1"})
    assert api.run(strategy, clients, start).arrays[1] == -1


def test_one_of_two_cannot_get_the_other_rejected_by_sending_more():
    def with_a_copy(msg, context):
        reply = message_api.client(Node())(msg, context)
        reply.content["ema"] = ArrayRecord(reply.content["arrays"].to_numpy_ndarrays())
        return reply

    guarded = message_api.run(defend(message_api.strategy(), []), {1: Node(), 2: with_a_copy})
    assert same(guarded, message_api.run(message_api.strategy(), nodes(2)))


def test_a_start_from_a_client_with_another_model_is_refused(monkeypatch):
    odd = [START[0], np.ones(5, np.float32)]
    asked = older.strategy(start=odd).initial_parameters
    monkeypatch.setattr(
        "flwr.server.Server._get_initial_parameters",
        lambda self, *_, **__: self.strategy.initialize_parameters(self._client_manager) or asked,
    )
    clients = {i: Steps(lambda _, i=i: odd if i == 1 else START) for i in range(1, 5)}
    with pytest.raises(ConfigError, match="initial_parameters"):
        older.run(defend(older.strategy(initial_parameters=None), []), clients)
