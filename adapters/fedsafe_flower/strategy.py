"""A strategy for Flower's Message API that guards another. It uses Flower's public names only."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest import mock

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedsafe_flower import _records as records
from fedsafe_flower._bundle import check_bundle
from fedsafe_flower._quirks import adapted
from fedsafe_flower._traits import Traits
from fedsafe_plugins import (
    ConfigSource,
    Evidence,
    Guard,
    Handover,
    Mean,
    Original,
    Session,
    State,
    Survivors,
    Values,
)

OUTERMOST = (
    "Leaving clients out beneath a differential-privacy wrapper would weaken its guarantee, so the "
    "guard must be the outermost strategy. Call defend() on the wrapper, not on the strategy "
    "inside it. To drive a GuardedStrategy's rounds yourself, call its begin() first."
)


class GuardedStrategy(Strategy):
    """Judge each round's replies before another strategy aggregates them.

    `config` is whatever `Guard.from_config` takes. Like Flower's own wrappers, this one runs the
    standard loop. To keep a subclass's own `start`, or for the older API, use `defend`.

    >>> GuardedStrategy(FedAvg(), "auto").start(grid, initial_arrays, num_rounds=10)
    """

    API: ClassVar[str] = "Message API"
    AGGREGATE: ClassVar[str] = "aggregate_train"
    METHODS: ClassVar[tuple[str, ...]] = (
        AGGREGATE,
        "configure_train",
        "configure_evaluate",
        "aggregate_evaluate",
    )

    def __init__(self, strategy: Any, config: ConfigSource | Guard = None) -> None:
        self.strategy = strategy
        self._traits = traits = Traits(strategy, self.API, self.AGGREGATE)
        ask_clients = self._ask_clients if self.API == GuardedStrategy.API else None
        self.session = Session(config, traits.host(ask_clients), traits.toolkit(), traits.setup)
        self.fedsafe_guard = self.session.guard
        # Taken now, because `defend` puts this wrapper's methods in their place.
        self._inner = SimpleNamespace(**{name: getattr(strategy, name) for name in self.METHODS})
        self._grid: Any = None
        self._timeout = 3600.0
        self._sent: list[Message] = []

    def start(self, *args: Any, **kwargs: Any) -> Any:
        """Run Flower's loop, from the saved model if the run resumes."""
        return self._run(super().start, *args, **kwargs)

    def begin(self, arrays: ArrayRecord) -> ArrayRecord:
        """Before a loop of your own: return the arrays to start from. `start` calls it for you."""
        start = self.session.start(state := records.state_of(arrays))
        return arrays if start is state else records.record_of(start or {})

    def summary(self) -> None:
        """Log the inner strategy's settings."""
        self.strategy.summary()

    def configure_train(
        self,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        *a: Any,
        **k: Any,
    ) -> list[Message]:
        """Note the global model, and add the defenses' instructions to each message."""
        self._require_outermost()
        if (state := self.session.model_to_send(given := records.state_of(arrays))) is not given:
            arrays = records.record_of(state)
        # Called in a done round too, since a strategy may keep a schedule here.
        messages = list(self._inner.configure_train(server_round, arrays, config, grid, *a, **k))
        if self.session.is_done(server_round):
            return []
        self._connect(grid, grid.get_node_ids)
        sampled = {str(message.metadata.dst_node_id) for message in messages}
        state = records.state_of(arrays)
        problem = self.session.sub_model_problem(state, records.other_models(messages, arrays))
        instructions = self.session.broadcast(state, sampled, problem)
        self._sent = records.with_instructions(messages, instructions)
        return self._sent

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message], *args: Any, **kwargs: Any
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Hand the inner strategy the defended mean, or the survivors if it has its own rule."""
        session, count_key, messages = self.session, self._traits.count_key, list(replies)
        if session.is_done(server_round):
            return records.record_of(session.model_to_send(session.sent)), None
        if not (messages or self._sent):
            return self._inner.aggregate_train(server_round, [], *args, **kwargs)
        received, failed = records.read_replies(messages, session.sent, count_key)
        arrays, metrics, stepped = None, None, None

        def aggregate(handed: list[Message]) -> None:
            nonlocal arrays, metrics
            arrays, metrics = self._inner.aggregate_train(server_round, handed, *args, **kwargs)

        def of_all(*_: object) -> MetricRecord | None:
            return metrics

        def step(handover: Handover) -> State | None:
            nonlocal metrics, stepped
            match handover:
                case Original():
                    aggregate(messages)
                case Survivors():
                    survivors = adapted(handover, received, self._traits, session)
                    aggregate(records.write_replies(survivors, count_key) + failed)
                case Mean(state, survivors):
                    reports = [
                        x.content for x in records.write_replies(survivors, count_key, False)
                    ]
                    metrics = self.strategy.train_metrics_aggr_fn(reports, count_key)
                    if self._traits.only_averages:
                        return state  # FedAvg would copy the one reply three times, and return it.
                    mean = records.as_only_reply(survivors[0].native, state, count_key)
                    with mock.patch.object(self.strategy, "train_metrics_aggr_fn", of_all):
                        aggregate([mean, *failed])
            stepped = None if arrays is None else records.state_of(arrays)
            return stepped

        result = session.aggregate([*received, *records.lost(failed, self._sent)], step)
        if result.state is not stepped:
            arrays = None if result.state is None else records.record_of(result.state)
        return arrays, MetricRecord({**(metrics or {}), **result.metrics})

    def configure_evaluate(self, server_round: int, *args: Any, **kwargs: Any) -> Any:
        """Pass it on. Of a resumed run's done rounds, only the last is evaluated again."""
        return (
            self._unless_done(self._inner.configure_evaluate, server_round, *args, **kwargs) or []
        )

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> Any:
        """Leave out the evaluations that can't be averaged."""
        count_key, messages = self._traits.count_key, list(replies)
        received, failed = records.read_replies(messages, self.session.sent, count_key)
        usable = self.session.screen_evaluations(received, self._traits.counts_evaluations)
        if usable is not None:
            # Flower 1.21 raises if it is handed errors alone.
            messages = records.write_replies(usable, count_key, False) + (failed if usable else [])
        return self._inner.aggregate_evaluate(server_round, messages)

    def _run(self, start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(start).bind(*args, **kwargs)
        for given in (call.arguments, call.arguments.get("kwargs", {})):
            self._timeout = given.get("timeout", self._timeout)
            if isinstance(given.get("initial_arrays"), ArrayRecord):
                given["initial_arrays"] = self.begin(given["initial_arrays"])
            if self.session.resumed_after and given.get("evaluate_fn"):
                given["evaluate_fn"] = partial(self._unless_done, given["evaluate_fn"])
            if self.session.resumed_after and given.get("should_stop"):
                given["should_stop"] = partial(self._should_stop, given["should_stop"])
        result = start(*call.args, **call.kwargs)
        self.session.finish()
        return result

    def _require_outermost(self) -> None:
        # Under another wrapper, that one's `start` runs, and this one's never does.
        if not self.session.started:
            self.session.work_around(partial(self.session.describe, problems=(OUTERMOST,)))

    def _connect(self, grid: Any, connected: Callable[[], Iterable[object]]) -> None:
        """Before messages go out. Flower's public names don't tell a simulation from a real run."""
        if grid is not self._grid:
            check_bundle(self.fedsafe_guard.config, grid)
            self.session.describe(deployed=True)
        self.session.identify(map(str, connected()))
        self._grid = grid

    def _unless_done(self, function: Callable[..., Any], number: int, /, *a: Any, **k: Any) -> Any:
        return None if self.session.is_done(number + 1) else function(number, *a, **k)

    def _should_stop(self, predicate: Callable[..., bool], number: int, result: Any) -> bool:
        # A resumed run has no metrics for its done rounds, so the predicate has nothing to read.
        return not self.session.is_done(number) and predicate(number, result)

    def _ask_clients(self, questions: Mapping[str, Values]) -> dict[str, Evidence]:
        model = records.record_of(self.session.sent)
        contents: dict[tuple[int, ...], RecordDict] = {}
        messages = []
        for id_, question in questions.items():
            # A question may hold whole models, and is often the same for everybody.
            same = tuple(map(id, question.values()))
            if same not in contents:
                asked = records.question_record(question)
                contents[same] = RecordDict({"arrays": model, records.QUESTION: asked})
            messages.append(Message(contents[same], int(id_), "query.fedsafe"))
        replies = list(self._grid.send_and_receive(messages, timeout=self._timeout))
        answers = {
            str(reply.metadata.src_node_id): records.take_evidence(reply)
            for reply in replies
            if not reply.has_error()
        }
        cause = "".join(
            f"One reported {records.error_of(x)}. " for x in replies[:1] if x.has_error()
        )
        advice = 'Under @app.query("fedsafe"), return fedsafe_flower.answer(msg, model, batches).'
        return self.session.read_answers(answers, cause + advice)
