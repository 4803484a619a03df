"""The client's side: running the hooks of whichever defenses the server names."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import pluggy
from torch import Tensor

from fedsafe_hooks import MAX_EVIDENCE_BYTES, ConfigError, Evidence, Training, Values
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.loading.entry_points import load_plugin
from fedsafe_plugins.loading.hooks import call_hook, errors_named_after, read_hooks
from fedsafe_plugins.storage.codec import pack


def is_withheld(despite_local_dp: bool, local_dp: bool = False) -> bool:
    """Evidence carries no noise, and would void a client's guarantee without changing its epsilon.

    `local_dp` says that the toolkit adds noise on this client. Opacus is noticed here.
    """
    if withheld := (local_dp or "opacus" in sys.modules) and not despite_local_dp:
        logger.warning(
            "fedsafe: this client uses local differential privacy, so it sends no evidence"
        )
    return withheld


def pack_evidence(evidence: Evidence) -> bytes:
    """Evidence as the server takes it."""
    if len(data := pack(evidence)) > MAX_EVIDENCE_BYTES:
        raise ConfigError(
            f"The evidence takes {len(data):,} bytes, and the server accepts "
            f"{MAX_EVIDENCE_BYTES:,}. Record fewer steps or a smaller layer."
        )
    return data


@contextmanager
def record_evidence(
    instructions: Values, training: Training, *, despite_local_dp: bool = False
) -> Iterator[dict[str, Tensor]]:
    """Wrap local training. The dict is full when the block ends; send it with the update.

    `instructions` is what `Guard.instructions` returned on the server. In a process that has
    imported Opacus the dict stays empty, unless `despite_local_dp` is set.
    """
    evidence: dict[str, Tensor] = {}
    if instructions and is_withheld(despite_local_dp):
        instructions = {}
    with ExitStack() as stack:
        parts = []
        for name, values in instructions.items():
            hook = _client_hook(name, "record_training")
            with errors_named_after(name, "record_training"):
                recorder = call_hook(hook, instructions=values, training=training)
                parts.append(stack.enter_context(recorder))
        yield evidence
    # The training itself may have been the first to import Opacus.
    if parts and not is_withheld(despite_local_dp):
        for part in parts:
            evidence.update(part)


def answer_question(
    question: Values, training: Training, *, despite_local_dp: bool = False
) -> dict[str, Tensor]:
    """Answer one question of `Host.ask_clients`, with the same care as `record_evidence`."""
    answer: dict[str, Tensor] = {}
    if is_withheld(despite_local_dp):
        return answer
    for name, values in question.items():
        hook = _client_hook(name, "answer_server")
        with errors_named_after(name, "answer_server"):
            answer.update(call_hook(hook, question=values, training=training))
    return answer


@cache
def _client_hook(name: str, hook: str) -> pluggy.HookImpl:
    # Only installed names resolve, so a server can't make a client import what it likes.
    hooks = read_hooks(name, load_plugin(name))
    if hook not in hooks:
        raise ConfigError(f"{name} has no {hook} hook here. Install the server's version of it.")
    return hooks[hook]
