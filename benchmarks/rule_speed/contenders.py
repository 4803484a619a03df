"""Everything that is timed. Import it with Flower already offline.

A contender is a function that gets ready for one round, untimed, and returns the call to time.
"""

import copy
import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

import fedsafe_flower
from fedsafe_plugins import ClientUpdate, Guard
from rule_speed.rounds import Round

with suppress(ImportError):  # Newer releases stamp each message with the running task.
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1

Contender = Callable[[], Callable[[], object]]

RADIUS = 1.0
MAX_PEER_BYTES = 6 << 30


def our_configs(round: Round) -> dict[str, list[Any]]:
    f = {"malicious": round.malicious}
    options = {
        "median": {},
        "trimmed-mean": {"trim": 0.2},
        "krum": f,
        "multi-krum": f,
        "geometric-median": {},
        "bulyan": {"malicious": _bulyan_f(round)},
        "norm-clip": {"max_norm": RADIUS},
        "centered-clip": {"radius": RADIUS},
        "nnm": f,
        "foolsgold": {},
        "flair": f,
        "fedrola": {},
        "fltrust": {"train": lambda _: round.states[0]},
        "flame": {},
        "dnc": f,
        "residual": {},
    }
    return {"mean": [], **{name: [{"name": name, **own}] for name, own in options.items()}}


def floor(round: Round) -> Contender:
    """Reading each update once, from one piece of memory a client."""
    rows = [torch.cat([t.flatten() for t in s.values() if t.dim()]) for s in round.states]
    return lambda: lambda: [row.sum() for row in rows]


def through_guard(round: Round, config: list[Any]) -> Contender:
    guard = Guard.from_config(config)
    updates = [ClientUpdate(str(i), state, 10) for i, state in enumerate(round.states)]
    return lambda: lambda: guard.run_round(round.start, updates).state


class Flower:
    """A round as Flower's server holds it, and the strategies that can take it."""

    def __init__(self, round: Round) -> None:
        self._round = round
        self._records = [ArrayRecord(state) for state in (round.start, *round.states)]

    def defended(self, config: list[Any]) -> Contender:
        return self._timing(fedsafe_flower.defend(flower.FedAvg(), config))

    def peers(self, rule: str) -> dict[str, Contender]:
        n, f = len(self._round.states), self._round.malicious
        strategies = {
            "mean": flower.FedAvg,
            "median": flower.FedMedian,
            "trimmed-mean": lambda: flower.FedTrimmedAvg(beta=0.2),
            "krum": lambda: flower.Krum(num_malicious_nodes=f),
            "multi-krum": lambda: flower.MultiKrum(
                num_malicious_nodes=f, num_nodes_to_select=n - f
            ),
            "bulyan": lambda: flower.Bulyan(num_malicious_nodes=_bulyan_f(self._round)),
            "norm-clip": lambda: flower.DifferentialPrivacyServerSideFixedClipping(
                flower.FedAvg(), 0.0, RADIUS, n
            ),
        }
        return {"flower": self._timing(strategies[rule]())} if rule in strategies else {}

    def _timing(self, strategy: Any) -> Contender:
        nodes = range(2, len(self._records) + 1)
        grid = SimpleNamespace(get_node_ids=lambda: list(nodes))

        def get_ready() -> Callable[[], object]:
            # Some strategies empty or replace the records that they get.
            start, *records = (ArrayRecord(dict(record)) for record in self._records)
            replies = [
                Message(
                    RecordDict({"arrays": record, "metrics": MetricRecord({"num-examples": 10})}),
                    reply_to=Message(RecordDict(), node, "train"),
                )
                for node, record in zip(nodes, records, strict=True)
            ]

            def run() -> None:
                strategy.configure_train(1, start, ConfigRecord(), grid)
                arrays, _ = strategy.aggregate_train(1, replies)
                assert arrays, "the strategy skipped the round"

            return run

        return get_ready


def byzfl_peers(round: Round, rule: str) -> dict[str, Contender]:
    """ByzFL on torch and on NumPy. It takes a matrix, which one `torch.cat` makes of the states."""
    byzfl = _import_byzfl_rules()
    n, f = len(round.states), round.malicious
    shapes = {key: tensor.shape for key, tensor in round.start.items() if tensor.dim()}
    size = sum(shape.numel() for shape in shapes.values())
    steps = {
        "mean": [byzfl.Average()],
        "median": [byzfl.Median()],
        "trimmed-mean": [byzfl.TrMean(f)],
        "krum": [byzfl.Krum(f)],
        "multi-krum": [byzfl.MultiKrum(f)],
        # Its default of three steps stops far short of where ours does.
        "geometric-median": [byzfl.GeometricMedian()],
        "norm-clip": [byzfl.Clipping(RADIUS), byzfl.Average()],
        "centered-clip": [byzfl.CenteredClipping(tau=RADIUS)],
        "nnm": [byzfl.NNM(f), byzfl.Average()],
    }
    # Its NNM builds an array of every client's neighbours.
    if rule not in steps or (rule == "nnm" and 4 * n * (n - f) * size > MAX_PEER_BYTES):
        return {}

    def run(own_steps: list[Any], on_numpy: bool) -> object:
        matrix = torch.cat([state[key].view(-1) for state in round.states for key in shapes])
        matrix, origin = matrix.view(n, size).float(), None
        if rule.endswith("clip"):
            origin = torch.cat([round.start[key].view(-1) for key in shapes])
            matrix -= origin
        result = matrix.numpy() if on_numpy else matrix
        for step in own_steps:
            result = step(result)
        vector = torch.as_tensor(result) if origin is None else torch.as_tensor(result) + origin
        parts = vector.to(round.start["t0"].dtype).split([s.numel() for s in shapes.values()])
        return {key: part.view(shapes[key]) for key, part in zip(shapes, parts, strict=True)}

    peers: dict[str, Contender] = {"byzfl": lambda: partial(run, steps[rule], on_numpy=False)}
    # On NumPy its distances are a scalar loop over all pairs, which can win only in small rounds.
    if rule not in ("krum", "multi-krum", "nnm") or n * n * size < 1e9:
        numpy_steps = copy.deepcopy(steps[rule])
        peers["byzfl-numpy"] = lambda: partial(run, numpy_steps, on_numpy=True)
    return peers


def _bulyan_f(round: Round) -> int:
    return min(round.malicious, (len(round.states) - 3) // 4)


def _import_byzfl_rules() -> Any:
    """Skip the package's own `__init__`, whose simulator needs torchvision and seaborn."""
    if "byzfl" not in sys.modules:
        if not (spec := find_spec("byzfl")):
            sys.exit("The benchmark needs ByzFL: pip install --no-deps byzfl==0.0.11")
        sys.modules["byzfl"] = module_from_spec(spec)
    return importlib.import_module("byzfl.aggregators")
