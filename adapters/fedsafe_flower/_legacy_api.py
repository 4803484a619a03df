"""The adapter for strategies of the older API, `flwr.server.strategy`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from flwr.common import EvaluateRes, FitIns, FitRes, Parameters, Scalar, parameters_to_ndarrays
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy

from fedsafe_flower._adapter import Adapter, figures
from fedsafe_flower._metrics import is_number
from fedsafe_flower._reply import Reply
from fedsafe_flower._seams import called_by, callers, is_a, replaced
from fedsafe_flower._wire import EVIDENCE, INSTRUCTIONS, Arrays
from fedsafe_plugins import ConfigError, Guard, Outcome

FitResult = tuple[ClientProxy, FitRes]
Aggregated = tuple[Parameters | None, dict[str, Scalar]]

HIDDEN = (
    "Under secure aggregation single updates are hidden from the server, so none can be judged. "
    "Run without SecAgg and SecAgg+, or without the guard."
)


class LegacyAdapter(Adapter):
    """Guards `aggregate_fit`, and carries instructions and evidence."""

    API = "older API"
    AGGREGATE = "aggregate_fit"
    METHODS = (
        "initialize_parameters",
        "configure_fit",
        "aggregate_fit",
        "configure_evaluate",
        "aggregate_evaluate",
        "evaluate",
    )

    def __init__(self, strategy: Any, guard: Guard, names: Sequence[str] | None) -> None:
        super().__init__(strategy, guard)
        self._names = names

    def initialize_parameters(
        self, own: Callable[..., Parameters | None], /, client_manager: ClientManager
    ) -> Parameters | None:
        parameters = own(client_manager)
        if not (first := self.first_arrays(self._named(parameters) if parameters else None)):
            return parameters
        if parameters is None:
            return _parameters(first)
        # In place, and again for FedOpt: server optimisers keep their own hold on the start.
        parameters.tensors = list(first.values())
        if is_a(self.traits.core, "FedOpt") and not self.resumed_after:
            self.traits.core.current_weights = parameters_to_ndarrays(parameters)
        return parameters

    def configure_fit(
        self,
        own: Callable[..., list[tuple[ClientProxy, FitIns]]],
        /,
        server_round: int,
        parameters: Parameters,
        client_manager: ClientManager,
    ) -> list[tuple[ClientProxy, FitIns]]:
        if called_by("SecAgg*"):
            raise ConfigError(HIDDEN)
        if self.is_done(server_round):
            own(server_round, parameters, client_manager)  # a strategy may keep a schedule here
            return []
        if self._names and len(self._names) != len(parameters.tensors) and not self.guard.rounds:
            raise ConfigError(
                f"defend() got {len(self._names)} names for {len(parameters.tensors)} arrays. "
                "Give one for each, in order."
            )
        instructions = self.broadcast(self._named(parameters))
        asked = own(server_round, parameters, client_manager)
        for proxy, _ in asked[:1]:
            self.meet(getattr(proxy, "grid", proxy), lambda: client_manager.all())
        self.sampled = {proxy.cid for proxy, _ in asked}
        if instructions is None:
            return asked
        added = {INSTRUCTIONS: instructions}
        return [(proxy, replace(ins, config={**ins.config, **added})) for proxy, ins in asked]

    def aggregate_fit(
        self,
        own: Callable[..., Aggregated],
        /,
        server_round: int,
        results: list[FitResult],
        failures: list[FitResult | BaseException],
        *args: Any,
        **kwargs: Any,
    ) -> Aggregated:
        def aggregate(handed: list[FitResult]) -> Aggregated:
            return own(server_round, handed, failures, *args, **kwargs)

        # Secure aggregation puts one object, the sum, into every result.
        if len(results) > 1 and len({id(res.parameters) for _, res in results}) == 1:
            raise ConfigError(HIDDEN)
        replies = [self._read(result) for result in results]
        outcome = self.judge(replies, {})
        if not self.guard.enforcing:
            parameters, metrics = aggregate(results)
        else:
            parameters, metrics = self._enforce(aggregate, outcome, replies, server_round)
        self.commit(self._named(parameters) if parameters else None)
        if server_round == _last_round():
            self.finish()
        return parameters, {**metrics, **figures(outcome)}

    def aggregate_evaluate(
        self,
        own: Callable[..., tuple[float | None, dict[str, Scalar]]],
        /,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        if self.guard.enforcing:
            replies = [
                Reply(proxy.cid, (proxy, res), count=res.num_examples, metrics=res.metrics)
                if is_number(res.loss)
                else Reply(proxy.cid, (proxy, res), problem="its loss is not finite")
                for proxy, res in results
            ]
            results = [_write(reply) for reply in self.evaluations(replies)]
        return own(server_round, results, failures)

    def _enforce(
        self,
        aggregate: Callable[[list[FitResult]], Aggregated],
        outcome: Outcome,
        replies: list[Reply[FitResult]],
        server_round: int,
    ) -> Aggregated:
        core = self.traits.core
        # Bulyan raises where the Message API's skips.
        needed = 4 * core.num_malicious_clients + 3 if is_a(core, "Bulyan") else 1
        if len(outcome.shares) < needed:
            return None, {}
        # FedAvgM creates its momentum only in round 1, which may have been skipped.
        if is_a(core, "FedAvgM") and core.momentum_vector is None and server_round > 1:
            core.momentum_vector = [0.0] * len(self.sent)
        survivors = self.survivors(outcome, replies)
        if self.traits.averages:
            parameters, metrics = self._step(aggregate, outcome, survivors)
        else:
            handed = [_write(reply, parameters=_parameters(reply.arrays)) for reply in survivors]
            parameters, metrics = aggregate(handed)
        if parameters is not None:
            arrays = self._named(parameters)
            arrays.update(list(self.repairs(outcome, arrays)))
            parameters = replace(parameters, tensors=list(arrays.values()))
        return parameters, metrics

    def _step(
        self,
        aggregate: Callable[[list[FitResult]], Aggregated],
        outcome: Outcome,
        survivors: list[Reply[FitResult]],
    ) -> Aggregated:
        """Hand an averaging strategy the mean as one result, and its metrics every survivor's."""
        parameters = _parameters(self.mean(outcome, survivors))
        mean = _write(replace(survivors[0], count=1), parameters=parameters)
        # This one compares the number of results with that of failures.
        copies = len(survivors) if is_a(self.strategy, "FaultTolerantFedAvg") else 1
        reports = [(reply.count, reply.metrics) for reply in survivors]
        summarise = self.strategy.fit_metrics_aggregation_fn
        stand_in = summarise and (lambda _: summarise(reports))
        with replaced(self.strategy, "fit_metrics_aggregation_fn", stand_in):
            return aggregate([mean] * copies)

    def _read(self, result: FitResult) -> Reply[FitResult]:
        proxy, res = result
        evidence = res.metrics.pop(EVIDENCE, None)
        arrays = self._named(res.parameters)
        return Reply(proxy.cid, result, arrays, res.num_examples, res.metrics, evidence)

    def _named(self, parameters: Parameters) -> dict[str, bytes]:
        names = list(self._names or ())[: len(parameters.tensors)]
        pairs = enumerate(zip_longest(names, parameters.tensors))
        return {name or str(i): data for i, (name, data) in pairs}


def _parameters(arrays: Arrays) -> Parameters:
    return Parameters(list(arrays.values()), "numpy.ndarray")


def _write(reply: Reply[Any], **more: Any) -> tuple[ClientProxy, Any]:
    proxy, res = reply.native
    return proxy, replace(res, num_examples=reply.count, metrics=dict(reply.metrics), **more)


def _last_round() -> Any:
    """The run's length, from the loop that called. Nothing tells a strategy when its run ends."""
    for variables in callers():
        if is_a(variables["self"], "Server") and "num_rounds" in variables:
            return variables["num_rounds"]
        if is_a(variables["self"], "DefaultWorkflow") and "context" in variables:
            return variables["context"].config.num_rounds
    return None
