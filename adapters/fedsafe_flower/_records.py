"""Taking the Message API's replies apart, and putting them together again."""

import copy
import reprlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from statistics import mode
from typing import Any

from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict

from fedsafe_flower._reply import Reply
from fedsafe_flower._wire import EVIDENCE, Arrays, decode
from fedsafe_plugins import FedSafeError


def arrays_of(record: ArrayRecord) -> dict[str, bytes]:
    """A record's bytes. An `Array`'s own dtype and shape are mere claims, and are never read."""
    return {key: array.data for key, array in record.items()}


def record_of(arrays: Arrays) -> ArrayRecord:
    """A record of readable `.npy` bytes."""
    record = ArrayRecord()
    for key, tensor in decode(arrays).items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        record[key] = Array(dtype, tuple(tensor.shape), "numpy.ndarray", arrays[key])
    return record


def with_content(message: Message, records: Mapping[str, Any]) -> Message:
    """A copy of a message with other records."""
    message = copy.copy(message)
    message.content = RecordDict(dict(records))
    return message


def take_evidence(message: Message) -> object:
    """Remove a reply's evidence, which the app's own code should never meet."""
    record: Any = message.content.pop(EVIDENCE, None)
    return None if record is None else record.get(EVIDENCE, "")


class Batch:
    """One exchange's replies, with their evidence taken out.

    Each has a record of arrays and one of metrics, under names that the app chose. Other records
    of those two types are side state, such as SCAFFOLD's. Nothing broadcast says what that should
    look like, so a reply must have what most replies have.
    """

    def __init__(self, messages: list[Message], model: Arrays, count_key: str) -> None:
        self.messages, self.count_key, self._model = messages, count_key, model
        self.failed = [message for message in messages if message.has_error()]
        answered = [message for message in messages if not message.has_error()]
        evidence = list(map(take_evidence, answered))
        sides = Counter(side for message in answered for side in self._sides(message).items())
        self._usual = {name: form for (name, form), n in sides.items() if 2 * n > len(answered)}
        self.replies = list(map(self._read, answered, evidence))

    def write(self, replies: Sequence[Reply[Message]], *, with_arrays: bool) -> list[Message]:
        """Messages whose records go by the same names, as Flower demands."""
        names = [self._names(reply.native) for reply in replies]
        arrays_name = mode([own for own, _ in names if own is not None] or [None])
        metrics_name = mode([own for _, own in names if own is not None] or [None])
        messages = []
        for reply, (own_arrays, own_metrics) in zip(replies, names, strict=True):
            rare = self._sides(reply.native).keys() - self._usual.keys()
            records = {name: x for name, x in reply.native.content.items() if name not in rare}
            if with_arrays and arrays_name is not None:
                _put(records, own_arrays, arrays_name, record_of(reply.arrays))
            if metrics_name is not None:
                metrics = dict(reply.metrics)
                if self.count_key in metrics:
                    metrics[self.count_key] = reply.count
                _put(records, own_metrics, metrics_name, MetricRecord(metrics))
            messages.append(with_content(reply.native, records))
        return messages

    def _read(self, message: Message, evidence: object) -> Reply[Message]:
        content: Any = message.content
        arrays, metrics = (content.get(name, {}) for name in self._names(message))
        return Reply(
            id=str(message.metadata.src_node_id),
            native=message,
            arrays=arrays_of(arrays),
            count=metrics.get(self.count_key),
            metrics=dict(metrics),
            evidence=evidence,
            problem=self._side_problem(message),
        )

    def _names(self, message: Message) -> tuple[str | None, str | None]:
        """The names of the records that hold the model and the count."""
        arrays, metrics = message.content.array_records, message.content.metric_records
        return (
            min(arrays, key=lambda name: arrays[name].keys() != self._model.keys(), default=None),
            min(metrics, key=lambda name: self.count_key not in metrics[name], default=None),
        )

    def _sides(self, message: Message) -> dict[str, Hashable]:
        main = self._names(message)
        return {
            name: _form(record)
            for name, record in message.content.items()
            if isinstance(record, ArrayRecord | MetricRecord) and name not in main
        }

    def _side_problem(self, message: Message) -> str | None:
        sides = self._sides(message) if self._usual else {}
        for name, form in self._usual.items():
            if form is None or sides.get(name) != form:
                return f"its record {reprlib.repr(name)} is missing, misshapen or not finite"
        return None


def _form(record: ArrayRecord | MetricRecord) -> Hashable:
    """What side state must share to be summed; None if it can't be."""
    if isinstance(record, MetricRecord):
        return "metrics"
    try:
        tensors = decode(arrays_of(record))
    except FedSafeError:
        return None
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        return None
    return tuple((key, tensor.shape, tensor.is_floating_point()) for key, tensor in tensors.items())


def _put(records: dict[str, Any], old_name: str | None, name: str, record: object) -> None:
    if old_name is not None and old_name != name:
        del records[old_name]
    records[name] = record
