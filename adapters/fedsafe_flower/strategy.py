"""A strategy for Flower's Message API that guards another. It uses Flower's public names only."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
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
from fedsafe_flower._wire import QUERY_ACTION, QUESTION
from fedsafe_plugins import (
    ConfigError,
    ConfigSource,
    Evidence,
    FedSafeError,
    Guard,
    Handover,
    Mean,
    NoUpdate,
    Original,
    Session,
    State,
    Survivors,
    Values,
    pack,
    unpack_evidence,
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
        self._begun = self._ever_answered = False
        self._start: State | None = None
        """The model to start from, for as long as the caller still holds another."""
        self._sampled: set[str] = set()

    def start(self, *args: Any, **kwargs: Any) -> Any:
        """Run Flower's loop, from the saved model if the run resumes."""
        return self._run(super().start, *args, **kwargs)

    def begin(self, arrays: ArrayRecord) -> ArrayRecord:
        """Before a loop of your own: return the arrays to start from. `start` calls it for you."""
        state = records.state_of(arrays)
        start = self._begin(state)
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
        self._prepare(records.state_of(arrays))
        arrays = records.record_of(self._start) if self._start else arrays
        # Called in a done round too, since a strategy may keep a schedule here.
        messages = list(self._inner.configure_train(server_round, arrays, config, grid, *a, **k))
        if self.session.is_done(server_round):
            return []
        self._connect(grid, grid.get_node_ids)
        self._sampled = {str(message.metadata.dst_node_id) for message in messages}
        instructions = self.session.broadcast(records.state_of(arrays))
        return records.with_instructions(messages, instructions)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message], *args: Any, **kwargs: Any
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Hand the inner strategy the defended mean, or the survivors if it has its own rule."""
        session, count_key, messages = self.session, self._traits.count_key, list(replies)
        if session.is_done(server_round):
            return records.record_of(self._start) if self._start else None, None
        if not (messages or self._sampled):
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

        result = session.aggregate([*received, *self._lost(received, failed)], step)
        if (state := self._hand_back(result.state)) is not stepped:
            arrays = None if state is None else records.record_of(state)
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
        self._begun = False
        for given in (call.arguments, call.arguments.get("kwargs", {})):
            self._timeout = given.get("timeout", self._timeout)
            if isinstance(given.get("initial_arrays"), ArrayRecord):
                given["initial_arrays"] = self.begin(given["initial_arrays"])
            if self.session.resumed_after and given.get("evaluate_fn"):
                given["evaluate_fn"] = partial(self._unless_done, given["evaluate_fn"])
        result = start(*call.args, **call.kwargs)
        self.session.finish()
        return result

    def _begin(self, state: State | None) -> State | None:
        start, self._begun, self._grid = self.session.start(state), True, None
        self._start = None if start is state else start
        return start

    def _prepare(self, state: State) -> None:
        # Under another wrapper, that one's `start` runs, and this one's never does.
        if not self._begun:
            self.session.work_around(partial(self.session.describe, problems=(OUTERMOST,)))
            self._begin(state)

    def _connect(self, grid: Any, connected: Callable[[], Iterable[object]]) -> None:
        """Before the first message goes out. Flower doesn't say that a run is only simulated."""
        if self._grid is None:
            check_bundle(self.fedsafe_guard.config, grid)
            self.session.describe(deployed=True)
            self.session.identify({}, map(str, connected()))
        self._grid = grid

    def _hand_back(self, state: State | None) -> State | None:
        state, self._start = state or self._start, None
        return state

    def _unless_done(self, function: Callable[..., Any], number: int, /, *a: Any, **k: Any) -> Any:
        return None if self.session.is_done(number + 1) else function(number, *a, **k)

    def _lost(self, received: Iterable[Any], failed: Iterable[Message]) -> list[NoUpdate]:
        errors = {
            str(message.metadata.src_node_id): records.error_of(message) for message in failed
        }
        silent = (self._sampled | errors.keys()) - {reply.id for reply in received}
        return [NoUpdate(id_, "lost", errors.get(id_, "no reply came")) for id_ in silent]

    def _ask_clients(self, questions: Mapping[str, Values]) -> dict[str, Evidence]:
        model = records.record_of(self.session.sent)
        contents: dict[tuple[int, ...], RecordDict] = {}
        messages = []
        for id_, question in questions.items():
            # A question may hold whole models, and is often the same for everybody.
            same = tuple(map(id, question.values()))
            if same not in contents:
                config = ConfigRecord({QUESTION: pack(question)})
                contents[same] = RecordDict({"arrays": model, "config": config})
            messages.append(Message(contents[same], int(id_), f"query.{QUERY_ACTION}"))
        answers: dict[str, Evidence] = {}
        cause = "no answer came"
        for reply in self._grid.send_and_receive(messages, timeout=self._timeout):
            if reply.has_error():
                cause = records.error_of(reply)
                continue
            with suppress(FedSafeError):
                if answer := unpack_evidence(records.take_evidence(reply)):
                    answers[str(reply.metadata.src_node_id)] = answer
        self._ever_answered |= bool(answers)
        if questions and not self._ever_answered:
            raise ConfigError(
                f"no client answered the server's question ({cause}). Under "
                f'@app.query("{QUERY_ACTION}") in the ClientApp, return '
                "fedsafe_flower.answer(msg, model, batches)."
            )
        return answers
