"""The adapter for strategies of the Message API, `flwr.serverapp.strategy`."""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedsafe_flower._adapter import Adapter, counts_of, warn_of_dropped
from fedsafe_flower._metrics import capped, is_count, mend
from fedsafe_flower._records import Batch, arrays_of, record_of, take_evidence, with_content
from fedsafe_flower._seams import is_a, replaced
from fedsafe_flower._wire import INSTRUCTIONS, QUERY_ACTION, QUESTION, unpack_evidence
from fedsafe_plugins import ConfigError, Evidence, FedSafeError, Guard, Outcome, Values, pack

Aggregated = tuple[ArrayRecord | None, MetricRecord | None]


class MessageAdapter(Adapter[Message]):
    """Guards `aggregate_train`, and carries instructions, evidence and questions."""

    API = "Message API"
    AGGREGATE = "aggregate_train"
    METHODS = ("start", "configure_train", "aggregate_train", "aggregate_evaluate")

    def __init__(self, strategy: Any, guard: Guard) -> None:
        super().__init__(strategy, guard, ask_clients=self._ask_clients)
        self._grid: Grid
        self._timeout = 3600.0
        self._ever_answered = False

    @property
    def _count_key(self) -> str:
        return getattr(self.layers[-1], "weighted_by_key", "num-examples")

    @property
    def _same_keys(self) -> bool:
        return is_a(self.layers[-1], "FedAvg")

    def start(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(own).bind(*args, **kwargs)
        given = call.arguments.get("kwargs", call.arguments)
        self._timeout = given.get("timeout", self._timeout)
        arrays = given.get("initial_arrays")
        if isinstance(arrays, ArrayRecord) and (first := self.first_arrays(arrays_of(arrays))):
            given["initial_arrays"] = record_of(first)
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
    ) -> list[Message]:
        instructions = self.broadcast(arrays_of(arrays))
        messages = list(own(server_round, arrays, config, grid))
        self._grid = grid
        self.sampled = {str(message.metadata.dst_node_id) for message in messages}
        return [_instruct(message, instructions) for message in messages]

    def aggregate_train(
        self, own: Callable[..., Aggregated], /, server_round: int, replies: Iterable[Message]
    ) -> Aggregated:
        messages = list(replies)
        if self.state and not (messages or self.sampled):
            return own(server_round, messages)
        failed = [message for message in messages if message.has_error()]
        answered = [message for message in messages if not message.has_error()]
        batch = Batch(answered, self.sent, self._count_key)
        read = [batch.read(message) for message in answered]
        outcome = self.judge(read, {str(m.metadata.src_node_id): _error(m) for m in failed})
        arrays, metrics = None, None
        if not self.guard.enforcing:
            arrays, metrics = own(server_round, messages)
        elif not outcome.skipped:
            survivors = self.survivors(outcome, read, same_keys=self._same_keys)
            handed = batch.write(survivors, with_arrays=not self.averages)
            if self.averages:
                arrays, metrics = self._step(own, server_round, outcome, handed, failed)
            else:
                arrays, metrics = own(server_round, handed + failed)
            if arrays is not None:
                arrays.update(record_of(dict(self.integers(outcome, arrays_of(arrays)))))
        return arrays, MetricRecord({**(metrics or {}), **counts_of(outcome)})

    def _step(
        self,
        own: Callable[..., Aggregated],
        server_round: int,
        outcome: Outcome,
        survivors: list[Message],
        failed: list[Message],
    ) -> Aggregated:
        """Hand an averaging strategy the mean as one reply, and its metrics every survivor's."""
        contents = [message.content for message in survivors]
        metrics = self.strategy.train_metrics_aggr_fn(contents, self._count_key)
        mean = record_of(self.mean(outcome))
        reply = {"arrays": mean, "metrics": MetricRecord({self._count_key: 1})}
        with replaced(self.strategy, "train_metrics_aggr_fn", lambda *_: metrics):
            return own(server_round, [with_content(survivors[0], reply), *failed])

    def aggregate_evaluate(
        self,
        own: Callable[..., MetricRecord | None],
        /,
        server_round: int,
        replies: Iterable[Message],
    ) -> MetricRecord | None:
        if not self.guard.enforcing:
            return own(server_round, replies)
        messages = list(replies)
        failed = [message for message in messages if message.has_error()]
        answered = [message for message in messages if not message.has_error()]
        batch = Batch(answered, self.sent, self._count_key)
        read = [batch.read(message) for message in answered]
        kept = [reply for reply in read if is_count(reply.count)]
        warn_of_dropped(len(read), len(kept))
        counts = capped([reply.count for reply in kept], self.guard.config.max_examples_ratio)
        metrics = mend([reply.metrics for reply in kept], same_keys=self._same_keys)
        kept = [
            replace(r, count=n, metrics=m) for r, n, m in zip(kept, counts, metrics, strict=True)
        ]
        return own(server_round, batch.write(kept, with_arrays=False) + failed)

    def _ask_clients(self, questions: Mapping[str, Values]) -> dict[str, Evidence]:
        model = record_of(self.sent)
        messages = [
            Message(
                RecordDict({"arrays": model, "config": ConfigRecord({QUESTION: pack(question)})}),
                dst_node_id=int(id_),
                message_type=f"query.{QUERY_ACTION}",
            )
            for id_, question in questions.items()
        ]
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
                f"no client answered the server's question ({cause}). In the ClientApp, register "
                f'@app.query("{QUERY_ACTION}") to return fedsafe_flower.answer(msg, model, batches).'
            )
        return answers


def _instruct(message: Message, instructions: bytes | None) -> Message:
    if instructions is None:
        return message
    # Apps and Flower's own mods expect a single ConfigRecord, so instructions ride in a copy of it.
    name, config = next(iter(message.content.config_records.items()), (INSTRUCTIONS, {}))
    config = ConfigRecord({**config, INSTRUCTIONS: instructions})
    return with_content(message, {**message.content, name: config})


def _error(message: Message) -> str:
    # The end of a traceback says the most.
    return f"error {message.error.code}, {reprlib.repr(message.error.reason)}"
