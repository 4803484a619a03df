"""The adapter for strategies of the Message API, `flwr.serverapp.strategy`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedsafe_flower._adapter import Adapter, figures
from fedsafe_flower._records import Batch, arrays_of, record_of, take_evidence, with_content
from fedsafe_flower._reply import Reply
from fedsafe_flower._seams import replaced
from fedsafe_flower._wire import INSTRUCTIONS, QUERY_ACTION, QUESTION, unpack_evidence
from fedsafe_plugins import ConfigError, Evidence, FedSafeError, Guard, Outcome, Values, pack

Aggregated = tuple[ArrayRecord | None, MetricRecord | None]

MAX_ERROR_TEXT = 200


class MessageAdapter(Adapter):
    """Guards `aggregate_train`, and carries instructions, evidence and questions."""

    API = "Message API"
    AGGREGATE = "aggregate_train"
    METHODS = (
        "start",
        "configure_train",
        "aggregate_train",
        "configure_evaluate",
        "aggregate_evaluate",
    )

    def __init__(self, strategy: Any, guard: Guard) -> None:
        super().__init__(strategy, guard, ask_clients=self._ask_clients)
        self._grid: Grid
        self._timeout = 3600.0
        self._ever_answered = False
        self._resumed: ArrayRecord | None = None

    def start(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(own).bind(*args, **kwargs)
        for given in (call.arguments, call.arguments.get("kwargs", {})):
            self._timeout = given.get("timeout", self._timeout)
            arrays = given.get("initial_arrays")
            if isinstance(arrays, ArrayRecord) and (first := self.first_arrays(arrays_of(arrays))):
                given["initial_arrays"] = record_of(first)
            if self.resumed_after and given.get("evaluate_fn"):
                given["evaluate_fn"] = partial(self.evaluate, given["evaluate_fn"])
        result = own(*call.args, **call.kwargs)
        self.finish()
        return result

    def configure_train(
        self,
        own: Callable[..., Iterable[Message]],
        /,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        *args: Any,
        **kwargs: Any,
    ) -> list[Message]:
        if self.is_done(server_round):
            self._resumed = self._resumed or record_of(self.first_arrays(arrays_of(arrays)) or {})
            # Still called, since a strategy may keep a schedule here.
            list(own(server_round, self._resumed, config, grid, *args, **kwargs))
            return []
        instructions = self.broadcast(arrays_of(arrays))
        messages = list(own(server_round, arrays, config, grid, *args, **kwargs))
        self.meet(grid, grid.get_node_ids)
        self._grid = grid
        self.sampled = {str(message.metadata.dst_node_id) for message in messages}
        return [_instruct(message, instructions) for message in messages]

    def aggregate_train(
        self,
        own: Callable[..., Aggregated],
        /,
        server_round: int,
        replies: Iterable[Message],
        *args: Any,
        **kwargs: Any,
    ) -> Aggregated:
        def aggregate(messages: list[Message]) -> Aggregated:
            return own(server_round, messages, *args, **kwargs)

        if self.is_done(server_round):
            return self._resumed, None
        batch = self._batch(replies)
        if not (batch.messages or self.sampled):
            return aggregate([])
        errors = {str(message.metadata.src_node_id): _error(message) for message in batch.failed}
        outcome = self.judge(batch.replies, errors)
        arrays, metrics = None, None
        if not self.guard.enforcing:
            arrays, metrics = aggregate(batch.messages)
        elif not outcome.skipped:
            survivors = self.survivors(outcome, batch.replies)
            if self.traits.averages:
                arrays, metrics = self._step(aggregate, outcome, batch, survivors)
            else:
                handed = batch.write(survivors, with_arrays=True)
                arrays, metrics = aggregate(handed + batch.failed)
            if arrays is not None:
                arrays.update(record_of(dict(self.repairs(outcome, arrays_of(arrays)))))
        self.commit(None if arrays is None else arrays_of(arrays))
        return arrays, MetricRecord({**(metrics or {}), **figures(outcome)})

    def aggregate_evaluate(
        self,
        own: Callable[..., MetricRecord | None],
        /,
        server_round: int,
        replies: Iterable[Message],
    ) -> MetricRecord | None:
        if not self.guard.enforcing:
            return own(server_round, replies)
        batch = self._batch(replies)
        usable = batch.write(self.evaluations(batch.replies), with_arrays=False)
        # Flower 1.21 raises if it is handed errors alone.
        return own(server_round, usable and usable + batch.failed)

    def _batch(self, replies: Iterable[Message]) -> Batch:
        count_key = getattr(self.traits.core, "weighted_by_key", "num-examples")
        return Batch(list(replies), self.sent, count_key)

    def _step(
        self,
        aggregate: Callable[[list[Message]], Aggregated],
        outcome: Outcome,
        batch: Batch,
        survivors: list[Reply[Message]],
    ) -> Aggregated:
        """Hand an averaging strategy the mean as one reply, and its metrics every survivor's."""
        contents = [message.content for message in batch.write(survivors, with_arrays=False)]
        metrics = self.strategy.train_metrics_aggr_fn(contents, batch.count_key)
        mean = record_of(self.mean(outcome, survivors))
        if self.traits.only_averages:
            # FedAvg would copy the one reply three times, and return it.
            return mean, metrics
        records = {"arrays": mean, "metrics": MetricRecord({batch.count_key: 1})}
        with replaced(self.strategy, "train_metrics_aggr_fn", lambda *_: metrics):
            return aggregate([with_content(survivors[0].native, records), *batch.failed])

    def _ask_clients(self, questions: Mapping[str, Values]) -> dict[str, Evidence]:
        model = record_of(self.sent)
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
                cause = _error(reply)
                continue
            with suppress(FedSafeError):
                if answer := unpack_evidence(take_evidence(reply)):
                    answers[str(reply.metadata.src_node_id)] = answer
        self._ever_answered |= bool(answers)
        if questions and not self._ever_answered:
            raise ConfigError(
                f"no client answered the server's question ({cause}). Under "
                f'@app.query("{QUERY_ACTION}") in the ClientApp, return '
                "fedsafe_flower.answer(msg, model, batches)."
            )
        return answers


def _instruct(message: Message, instructions: bytes | None) -> Message:
    if instructions is None:
        return message
    # Apps and Flower's own mods expect one ConfigRecord, so instructions ride in a copy of it.
    configs: Mapping[str, Any] = message.content.config_records or {INSTRUCTIONS: {}}
    name = next(iter(configs))
    config = ConfigRecord({**configs[name], INSTRUCTIONS: instructions})
    return with_content(message, {**message.content, name: config})


def _error(message: Message) -> str:
    # The reason is often a traceback, whose end says the most.
    return f"error {message.error.code}, {str(message.error.reason)[-MAX_ERROR_TEXT:]!r}"
