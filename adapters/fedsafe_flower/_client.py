"""The client's side: recording evidence, attaching it, and answering the server's questions."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from flwr.app import ConfigRecord, Message, RecordDict
from torch import Tensor

from fedsafe_flower._records import EVIDENCE, INSTRUCTIONS, QUESTION, state_of
from fedsafe_flower._seams import under_local_dp
from fedsafe_plugins import (
    ConfigError,
    Evidence,
    Training,
    answer_question,
    holding,
    is_withheld,
    pack_evidence,
    record_evidence,
    unpack,
)

ReplyT = TypeVar("ReplyT", bound=Message | MutableMapping[str, Any])


def reply_with_evidence(
    content: RecordDict,
    msg: Message,
    model: torch.nn.Module,
    batches: Iterable[Any],
    *,
    despite_local_dp: bool = False,
) -> Message:
    """Use in place of `Message(content, reply_to=msg)`, to add the evidence the server asked for.

    It is computed from `batches` with the weights in `msg`; `model` gets its own back afterwards.
    For a defense that must watch the training itself, use `recording`.
    """
    evidence: Evidence = {}
    if _read(msg, INSTRUCTIONS) and not _withheld(despite_local_dp):
        with (
            _as_received(model, msg),
            recording(msg, model, batches, despite_local_dp=True) as evidence,
        ):
            pass
    reply = Message(content, reply_to=msg)
    return attach_evidence(reply, evidence, despite_local_dp=despite_local_dp)


@contextmanager
def recording(
    msg: Message | Mapping[str, Any],
    model: torch.nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    trainer: Any = None,
    despite_local_dp: bool = False,
) -> Iterator[dict[str, Tensor]]:
    """Wrap local training, for any defense. Afterwards, pass the dict to `attach_evidence`.

    `msg` is the server's message, or `fit`'s config in the older API. `model` must already hold
    the received weights. If the server asked for nothing, nothing is recorded.
    """
    training = Training(model, batches, optimizer, trainer)
    with record_evidence(
        _read(msg, INSTRUCTIONS), training, despite_local_dp=despite_local_dp
    ) as evidence:
        yield evidence


def attach_evidence(reply: ReplyT, evidence: Evidence, *, despite_local_dp: bool = False) -> ReplyT:
    """Add evidence to a reply, to its `RecordDict`, or to `fit`'s metrics, and return that.

    Evidence bypasses the noise of Flower's `LocalDpMod` and of Opacus, so under them it is withheld
    unless `despite_local_dp` is set.
    """
    if not evidence or _withheld(despite_local_dp):
        return reply
    data = pack_evidence(evidence)
    target: Any = reply.content if isinstance(reply, Message) else reply
    target[EVIDENCE] = ConfigRecord({EVIDENCE: data}) if isinstance(target, RecordDict) else data
    return reply


def answer(
    msg: Message, model: torch.nn.Module, batches: Iterable[Any], *, despite_local_dp: bool = False
) -> Message:
    """Answer a defense's question. Return this from a function under `@app.query("fedsafe")`."""
    with _as_received(model, msg):
        asked = msg.content.array_records.get(QUESTION)
        question = unpack(asked[QUESTION].data) if asked else {}
        evidence = answer_question(
            question, Training(model, batches), despite_local_dp=despite_local_dp
        )
    reply = Message(RecordDict(), reply_to=msg)
    return attach_evidence(reply, evidence, despite_local_dp=despite_local_dp)


def _withheld(despite_local_dp: bool) -> bool:
    return not despite_local_dp and is_withheld(despite_local_dp, under_local_dp())


def _read(msg: Message | Mapping[str, Any], key: str) -> dict[str, Any]:
    configs: Any = msg.content.config_records.values() if isinstance(msg, Message) else [msg]
    return next((unpack(config[key]) for config in configs if key in config), {})


@contextmanager
def _as_received(model: torch.nn.Module, msg: Message) -> Iterator[None]:
    states = (state_of(x) for name, x in msg.content.array_records.items() if name != QUESTION)
    received = next(states, {})
    with ExitStack() as stack:
        try:
            stack.enter_context(holding(model, received))
        except ConfigError as error:
            raise ConfigError(
                f"{error} Load the message's arrays yourself, and wrap the training in "
                "fedsafe_flower.recording(msg, model, batches)."
            ) from None
        yield
