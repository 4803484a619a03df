"""The same guard for strategies of the older API, `flwr.server.strategy`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any
from unittest import mock

from flwr.common import FitIns, FitRes, Parameters
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy

from fedsafe_flower import _seams as seams
from fedsafe_flower._in_place import InPlace
from fedsafe_flower._quirks import adapted
from fedsafe_flower._records import EVIDENCE, INSTRUCTIONS
from fedsafe_flower._traits import is_a
from fedsafe_plugins import (
    ConfigError,
    Guard,
    Handover,
    Mean,
    Original,
    Reply,
    State,
    Survivors,
    is_number,
    pack,
    read_arrays,
    write_array,
)

HIDDEN = (
    "Under secure aggregation single updates are hidden from the server, so none can be judged. "
    "Run without SecAgg and SecAgg+, or without the guard."
)
EMPTY = (
    "The run starts with no model to compare replies with. Give the strategy initial_parameters."
)


class OlderApi(InPlace):
    """Converts the older API's results, which have no names, for the same session."""

    API = "older API"
    AGGREGATE = "aggregate_fit"
    METHODS = (
        *("initialize_parameters", "configure_fit", "aggregate_fit"),
        *("configure_evaluate", "aggregate_evaluate", "evaluate"),
    )

    def __init__(self, strategy: Any, guard: Guard, names: Sequence[str]) -> None:
        super().__init__(strategy, guard)
        self._names, self._clients_start = names, False

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        parameters = self._inner.initialize_parameters(client_manager)
        start = self.session.start(state := self._state_of(parameters) if parameters else None)
        self._clients_start = start is None
        return parameters if start is state else _parameters(start or {})

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        if seams.called_by("SecAgg*"):
            self.session.describe(problems=(HIDDEN,))
        if (
            len(self._names) not in (0, len(parameters.tensors) or len(self._names))
            and server_round == 1
        ):
            raise ConfigError(
                f"defend() got {len(self._names)} names for {len(parameters.tensors)} arrays. "
                "Give one for each, in order."
            )
        self._require_outermost()
        if (state := self.session.model_to_send(given := self._state_of(parameters))) is not given:
            parameters = _parameters(state)
        asked = self._inner.configure_fit(server_round, parameters, client_manager)
        if self.session.is_done(server_round):
            return []
        for proxy, _ in asked[:1]:
            self._connect(getattr(proxy, "grid", proxy), lambda: client_manager.all())
        others = (self._state_of(x.parameters) for _, x in asked if x.parameters is not parameters)
        problem = self.session.sub_model_problem(state, others) if state else EMPTY
        sampled = {proxy.cid for proxy, _ in asked}
        if not (instructions := self.session.broadcast(state, sampled, problem)):
            return asked
        added = {INSTRUCTIONS: pack(instructions)}
        return [(proxy, replace(ins, config={**ins.config, **added})) for proxy, ins in asked]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Parameters | None, dict[str, Any]]:
        # Secure aggregation puts one object, the sum, into every result.
        if len(results) > 1 and len({id(res.parameters) for _, res in results}) == 1:
            self.session.describe(problems=(HIDDEN,))
        received = [
            Reply(proxy.cid, state, res.num_examples, evidence, res.metrics, native=(proxy, res))
            for proxy, res in results
            for state, evidence in [
                (self._state_of(res.parameters), res.metrics.pop(EVIDENCE, None))
            ]
        ]
        core, parameters, metrics, stepped = self._traits.core, None, {}, None

        def aggregate(handed: list[tuple[ClientProxy, FitRes]]) -> None:
            nonlocal parameters, metrics
            parameters, metrics = self._inner.aggregate_fit(server_round, handed, *args, **kwargs)

        def step(handover: Handover) -> State | None:
            nonlocal stepped
            match handover:
                case Original():
                    aggregate(results)
                # Bulyan raises where the Message API's skips.
                case Survivors(x) if (
                    is_a(core, "Bulyan") and len(x) < 4 * core.num_malicious_clients + 3
                ):
                    return None
                case Survivors():
                    survivors = adapted(handover, received, self._traits, self.session)
                    aggregate([_write(x, parameters=_parameters(x.state)) for x in survivors])
                case Mean(state, survivors):
                    mean = _write(replace(survivors[0], count=1), parameters=_parameters(state))
                    # This one compares the number of results with that of failures.
                    copies = len(survivors) if is_a(core, "FaultTolerantFedAvg") else 1
                    summarise = core.fit_metrics_aggregation_fn
                    of_all = summarise and (
                        lambda _: summarise([(x.count, x.metrics) for x in survivors])
                    )
                    with mock.patch.object(core, "fit_metrics_aggregation_fn", of_all):
                        aggregate([mean] * copies)
            stepped = None if parameters is None else self._state_of(parameters)
            return stepped

        # FedAvgM creates its momentum only in round 1, which may have been skipped.
        if is_a(core, "FedAvgM") and core.momentum_vector is None and server_round > 1:
            zeros = [0.0] * len(self.session.sent)
            self.session.work_around(lambda: setattr(core, "momentum_vector", zeros))
        result = self.session.aggregate(received, step)
        if self._clients_start and server_round == 1:
            self.session.work_around(
                lambda: self._require_shared_start([x.state for x in received])
            )
        if result.state is not stepped:
            parameters = None if result.state is None else _parameters(result.state)
        if server_round == seams.last_round():
            self.session.finish()
        return parameters, {**metrics, **result.metrics}

    def _require_shared_start(self, states: list[Any]) -> None:
        shapes = [
            [getattr(x, "shape", None) for x in s.values()] for s in (self.session.sent, *states)
        ]
        misfits = sum(each != shapes[0] for each in shapes)
        if 2 * misfits > len(states):
            raise ConfigError(
                "Flower took the first model from one client, and most others have another model. "
                "Give the strategy initial_parameters, or set start_from."
            )

    def evaluate(self, server_round: int, *args: Any, **kwargs: Any) -> Any:
        return self._unless_done(self._inner.evaluate, server_round, *args, **kwargs)

    def aggregate_evaluate(self, server_round: int, results: Any, failures: Any) -> Any:  # type: ignore[override]
        received = [
            Reply(proxy.cid, {}, res.num_examples, None, res.metrics, {}, problem, (proxy, res))
            for proxy, res in results
            for problem in [None if is_number(res.loss) else "its loss is not finite"]
        ]
        usable = self.session.screen_evaluations(received, self._traits.counts_evaluations)
        results = results if usable is None else list(map(_write, usable))
        return self._inner.aggregate_evaluate(server_round, results, failures)

    def _state_of(self, parameters: Parameters) -> dict[str, Any]:
        pairs = zip_longest(self._names[: len(parameters.tensors)], parameters.tensors)
        arrays = {name or str(i): data for i, (name, data) in enumerate(pairs)}
        return read_arrays(arrays, arrays)


def _parameters(state: State) -> Parameters:
    return Parameters(
        [x if isinstance(x, bytes) else write_array(x) for x in state.values()], "numpy.ndarray"
    )


def _write(reply: Reply, **more: Any) -> tuple[ClientProxy, Any]:
    proxy, res = reply.native
    return proxy, replace(res, num_examples=reply.count, metrics=dict(reply.metrics), **more)
