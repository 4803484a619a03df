"""Taking the Message API's replies apart, and putting them together again."""

import copy
import reprlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from statistics import mode
from typing import Any

from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict

from fedsafe_flower._adapter import Reply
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
    """One exchange's replies, and the form that most of them have.

    Each has a record of arrays and one of metrics, under names that the app chose. Any others of
    those two types are side state, such as SCAFFOLD's.
    """

    def __init__(self, messages: Sequence[Message], model: Arrays, count_key: str) -> None:
        self._model, self._count_key = model, count_key
        self._messages = messages
        sides = Counter(form for message in messages for form in self._sides(message).items())
        self._usual = {name: form for (name, form), n in sides.items() if 2 * n > len(messages)}

    def read(self, message: Message) -> Reply[Message]:
        """One reply in the adapter's terms."""
        content: Any = message.content
        arrays, metrics = (content.get(name, {}) for name in self._names(message))
        return Reply(
            id=str(message.metadata.src_node_id),
            native=message,
            evidence=take_evidence(message),
            arrays=arrays_of(arrays),
            count=metrics.get(self._count_key),
            metrics=dict(metrics),
            problem=self._side_problem(message),
        )

    def write(self, replies: Sequence[Reply[Message]], *, with_arrays: bool) -> list[Message]:
        """Messages whose records go by the same names, as Flower demands."""
        names = [self._names(reply.native) for reply in replies]
        arrays_name = mode([own for own, _ in names if own is not None] or [None])
        metrics_name = mode([own for _, own in names if own is not None] or [None])
        messages = []
        for reply, (own_arrays, own_metrics) in zip(replies, names, strict=True):
            content = reply.native.content
            rare = self._sides(reply.native).keys() - self._usual.keys()
            moved = {own_arrays, own_metrics}
            records = {name: content[name] for name in content if name not in rare | moved}
            if with_arrays and arrays_name is not None:
                records[arrays_name] = record_of(reply.arrays)
            elif own_arrays is not None:
                records[own_arrays] = content[own_arrays]
            if metrics_name is not None:
                metrics = dict(reply.metrics)
                if self._count_key in metrics:
                    metrics[self._count_key] = reply.count
                records[metrics_name] = MetricRecord(metrics)
            messages.append(with_content(reply.native, records))
        return messages

    def _names(self, message: Message) -> tuple[str | None, str | None]:
        """The names of the records that hold the model and the count."""
        arrays, metrics = message.content.array_records, message.content.metric_records
        return (
            min(arrays, key=lambda name: arrays[name].keys() != self._model.keys(), default=None),
            min(metrics, key=lambda name: self._count_key not in metrics[name], default=None),
        )

    def _sides(self, message: Message) -> dict[str, Hashable]:
        main = self._names(message)
        return {
            name: (type(record), tuple(record))
            for name, record in message.content.items()
            if isinstance(record, ArrayRecord | MetricRecord) and name not in main
        }

    def _side_problem(self, message: Message) -> str | None:
        sides = self._sides(message)
        for name, form in self._usual.items():
            record = message.content.get(name)
            if sides.get(name) != form:
                return f"its record {reprlib.repr(name)} is missing or has other keys"
            try:
                tensors = decode(arrays_of(record)) if isinstance(record, ArrayRecord) else {}
            except FedSafeError as error:
                return f"in its record {reprlib.repr(name)}, {error}"
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                return f"its record {reprlib.repr(name)} holds NaN or infinity"
        return None
