"""The same small federation under each of Flower's two strategy APIs."""

from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import flwr.server.strategy
import flwr.serverapp.strategy
import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.common import Code, EvaluateRes, FitRes, Parameters, Status, ndarray_to_bytes
from flwr.common import ndarrays_to_parameters as to_parameters
from flwr.common import parameters_to_ndarrays as to_ndarrays
from flwr.server import Server, ServerConfig, SimpleClientManager
from flwr.server.compat import start_grid
from flwr.server.server import fit_clients

from fedsafe_plugins import Plugin, hookimpl
from flower_local import LocalGrid

START = [np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4), np.ones(3, np.float32)]
OK = Status(Code.OK, "")


@dataclass
class Node:
    """A client that takes a small seeded step. Each field makes it misbehave in one way."""

    tamper: Any = list
    count: Any = None
    metrics: dict | None = None
    evaluation: dict = field(default_factory=dict)
    crashes: bool = False

    def train(self, node_id, arrays):
        if self.crashes:
            raise RuntimeError("out of memory")
        rng = np.random.default_rng(node_id)
        trained = [
            np.asarray(0.9 * x + rng.normal(0.1, 0.02, x.shape), np.float32)
            if old.dtype.kind == "f"
            else np.asarray(x + node_id, old.dtype)
            for x, old in zip(arrays, [*START, np.array(0)], strict=False)
        ]
        sent = [x if isinstance(x, bytes) else ndarray_to_bytes(x) for x in self.tamper(trained)]
        metrics = {"train_loss": node_id / 10} if self.metrics is None else self.metrics
        return sent, 10 + node_id if self.count is None else self.count, dict(metrics)

    def evaluate(self, node_id):
        return {"loss": float(node_id), "num-examples": 10, "score": 0.5} | self.evaluation


def nodes(n=8, **odd):
    """`nodes(n3=Node(...))` has node 3 misbehave."""
    return {i: odd.get(f"n{i}", Node()) for i in range(1, n + 1)}


@dataclass
class Run:
    arrays: list
    train: dict
    evaluate: dict


class Evidence(Plugin):
    seen: dict = {}  # noqa: RUF012 (pydantic copies it)

    @hookimpl
    def score_clients(self, changes):
        self.seen.update({update.client_id: update.evidence for update in changes.updates})


class Watch(Plugin):
    """Keeps each round's outcome."""

    outcomes: list = []  # noqa: RUF012 (pydantic copies it)

    @hookimpl
    def post_round(self, outcome):
        self.outcomes.append(outcome)


class MessageApi:
    name = "message"
    module = flwr.serverapp.strategy

    def strategy(self, kind="FedAvg", start=START, **options):
        if isinstance(kind, str) and not hasattr(self.module, kind):
            pytest.skip(f"this release has no {kind}")
        return (getattr(self.module, kind) if isinstance(kind, str) else kind)(**options)

    def client(self, node):
        def handle(msg, context):
            if msg.metadata.message_type == "evaluate":
                records = {"metrics": MetricRecord(node.evaluate(context.node_id))}
                return Message(RecordDict(records), reply_to=msg)
            received = msg.content["arrays"].to_numpy_ndarrays()
            sent, count, metrics = node.train(context.node_id, received)
            arrays = {str(i): Array("float32", (), "numpy.ndarray", x) for i, x in enumerate(sent)}
            metrics = MetricRecord({"num-examples": count, **metrics})
            content = RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics})
            return Message(content, reply_to=msg)

        return handle

    def grid(self, clients):
        return LocalGrid(
            {i: self.client(c) if isinstance(c, Node) else c for i, c in clients.items()}
        )

    def run(self, strategy, clients, start=START, rounds=3):
        result = strategy.start(self.grid(clients), ArrayRecord(list(start)), rounds)
        return Run(
            result.arrays.to_numpy_ndarrays(),
            dict(result.train_metrics_clientapp.get(rounds, {})),
            dict(result.evaluate_metrics_clientapp.get(rounds, {})),
        )


def average(reports):
    total = sum(count for count, _ in reports)
    return {key: sum(n * report[key] for n, report in reports) / total for key in reports[0][1]}


def _fit_in_order(**arguments):
    # Flower collects results in a set, and their order breaks Bulyan's ties.
    results, failures = fit_clients(**arguments)
    return sorted(results, key=lambda result: int(result[0].cid)), failures


class OlderApi(MessageApi):
    name = "older"
    module = flwr.server.strategy

    def strategy(self, kind="FedAvg", start=START, **options):
        defaults = {
            "initial_parameters": to_parameters(start),
            "fit_metrics_aggregation_fn": average,
            "evaluate_metrics_aggregation_fn": average,
            "evaluate_fn": lambda *_: (1.0, {}),
        }
        return super().strategy(kind, **defaults | options)

    def client(self, node, mods=None):
        class Older(Client):
            def __init__(self, node_id):
                self.node_id = node_id

            def fit(self, ins):
                sent, count, metrics = node.train(self.node_id, to_ndarrays(ins.parameters))
                return FitRes(OK, Parameters(sent, "numpy.ndarray"), count, metrics)

            def evaluate(self, ins):
                report = node.evaluate(self.node_id)
                return EvaluateRes(OK, report.pop("loss"), report.pop("num-examples"), report)

        return ClientApp(lambda context: Older(context.node_id), mods)

    def run(self, strategy, clients, start=START, rounds=3):
        server = strategy
        if not isinstance(server, Server):
            server = Server(client_manager=SimpleClientManager(), strategy=strategy)
        server.set_max_workers(1)
        with mock.patch("flwr.server.server.fit_clients", _fit_in_order):
            history = start_grid(
                grid=self.grid(clients), server=server, config=ServerConfig(rounds)
            )
        train, evaluate = (
            {key: values[-1][1] for key, values in metrics.items()}
            for metrics in (history.metrics_distributed_fit, history.metrics_distributed)
        )
        if history.losses_distributed:
            evaluate["loss"] = history.losses_distributed[-1][1]
        return Run(to_ndarrays(server.parameters), train, evaluate)


APIS = {api.name: api for api in (MessageApi(), OlderApi())}


def same(first, second, atol=2e-5):
    pairs = zip(first.arrays, second.arrays, strict=True)
    return all(np.allclose(a, b, rtol=0, atol=atol) for a, b in pairs)
