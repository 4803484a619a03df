"""Taking the Message API's messages apart, and putting them together again."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from statistics import mode
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from torch import Tensor

from fedsafe_plugins import NoUpdate, Reply, State, Values, pack, read_arrays, write_array

INSTRUCTIONS, EVIDENCE, QUESTION = "fedsafe.instructions", "fedsafe.evidence", "fedsafe.question"
MAX_ERROR_TEXT = 200


def state_of(record: ArrayRecord) -> dict[str, Any]:
    """A record's tensors, read from the bytes alone. An array that holds none stays as it is."""
    return read_arrays({key: array.data for key, array in record.items()}, record)


def question_record(question: Values) -> ArrayRecord:
    """Flower cuts only arrays into chunks, and a SuperLink's database takes no object over 1 GB."""
    data = pack(question)
    return ArrayRecord({QUESTION: Array("uint8", (len(data),), "fedsafe.packed", data)})


def record_of(state: State) -> ArrayRecord:
    """Undo `state_of`."""
    return ArrayRecord(
        {
            key: Array(
                str(x.dtype)[len("torch.") :], tuple(x.shape), "numpy.ndarray", write_array(x)
            )
            if isinstance(x, Tensor)
            else x
            for key, x in state.items()
        }
    )


def read_replies(
    messages: Sequence[Message], model: State, count_key: str
) -> tuple[list[Reply], list[Message]]:
    """The replies, with their evidence taken out, and the messages that report an error.

    The app names the records. Beside the model's and the count's, any are side state.
    """
    replies = []
    for message in (message for message in messages if not message.has_error()):
        evidence, content = take_evidence(message), message.content
        arrays, metrics = content.array_records, content.metric_records
        names = (
            min(arrays, key=lambda name: arrays[name].keys() != model.keys(), default=None),
            min(metrics, key=lambda name: count_key not in metrics[name], default=None),
        )
        states: dict[Any, State] = {name: {} for name in metrics}
        states |= {name: state_of(record) for name, record in arrays.items()}
        report = dict(metrics[names[1]]) if names[1] is not None else {}
        replies.append(
            Reply(
                id=str(message.metadata.src_node_id),
                state=states.get(names[0], {}),
                count=report.get(count_key),
                evidence=evidence,
                metrics=report,
                side_state={name: state for name, state in states.items() if name not in names},
                native=(message, *names),
            )
        )
    return replies, [message for message in messages if message.has_error()]


def write_replies(replies: Sequence[Reply], count_key: str, arrays: bool = True) -> list[Message]:
    """Messages whose records go by the same names, as Flower demands."""
    arrays_name, metrics_name = (
        mode([reply.native[i] for reply in replies if reply.native[i] is not None] or [None])
        for i in (1, 2)
    )
    messages = []
    for reply in replies:
        message, own_arrays, _ = reply.native
        records = {name: message.content[name] for name in reply.side_state}
        if arrays:
            records[arrays_name] = record_of(reply.state)
        elif own_arrays is not None:
            records[own_arrays] = message.content[own_arrays]
        if metrics_name is not None:
            count = {count_key: reply.count} if count_key in reply.metrics else {}
            records[metrics_name] = MetricRecord({**reply.metrics, **count})
        messages.append(with_content(message, {**message.content.config_records, **records}))
    return messages


def as_only_reply(native: Any, state: State, count_key: str) -> Message:
    """A reply that holds `state`, in the envelope of one that came."""
    records = {"arrays": record_of(state), "metrics": MetricRecord({count_key: 1})}
    return with_content(native[0], records)


def with_instructions(messages: list[Message], instructions: Values) -> list[Message]:
    """Apps and Flower's own mods expect one ConfigRecord, so instructions ride in a copy of it."""
    if not instructions:
        return messages
    packed, instructed = pack(instructions), []
    for message in messages:
        configs: Mapping[str, Any] = message.content.config_records or {INSTRUCTIONS: {}}
        name = next(iter(configs))
        config = ConfigRecord({**configs[name], INSTRUCTIONS: packed})
        instructed.append(with_content(message, {**message.content, name: config}))
    return instructed


def other_models(messages: Sequence[Message], model: ArrayRecord) -> Iterator[State]:
    """What each message holds in place of the global model, where that is something else."""
    for records in (list(message.content.array_records.values()) for message in messages):
        if records and not any(record is model for record in records):
            yield state_of(max(records, key=lambda record: len(record.keys() & model.keys())))


def with_content(message: Message, records: Mapping[str, Any]) -> Message:
    """A copy of a message with other records."""
    message = copy.copy(message)
    message.content = RecordDict(dict(records))
    return message


def take_evidence(message: Message) -> object:
    """Remove a reply's evidence, which the app's own code should never meet."""
    record: Any = message.content.pop(EVIDENCE, None)
    return None if record is None else record.get(EVIDENCE, "")


def lost(failed: Sequence[Message], sent: Sequence[Message]) -> list[NoUpdate]:
    """Who failed, and why. The SuperLink reports a node that is offline under its own id."""
    asked = {x.metadata.message_id: x.metadata.dst_node_id for x in sent if x.metadata.message_id}
    nodes = [asked.get(x.metadata.reply_to_message_id, x.metadata.src_node_id) for x in failed]
    return [NoUpdate(str(node), "lost", error_of(x)) for node, x in zip(nodes, failed, strict=True)]


def error_of(message: Message) -> str:
    """The reason is often a traceback, whose end says the most."""
    return f"error {message.error.code}, {str(message.error.reason)[-MAX_ERROR_TEXT:]!r}"
