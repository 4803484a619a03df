"""On a client: gathering the evidence that the server asks for, from any training loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fedsafe_hooks import Training, Values
from fedsafe_plugins.defenses.safe_fedllm.backbone import check_backbone
from fedsafe_plugins.defenses.safe_fedllm.client.shadow import ShadowBranch
from fedsafe_plugins.defenses.safe_fedllm.client.steps import StepLog

NAME = "safe-fedllm"

_listeners: list[tuple[set[int], Callable[[], None]]] = []


@contextmanager
def recorder(
    instructions: Values,
    model: torch.nn.Module,
    evidence: dict[str, Tensor],
    batches: Iterable[Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each optimiser step, and fill `evidence` at the end."""
    asked = instructions.get(NAME)
    if asked is None:
        yield lambda: None
        return
    check_backbone(asked["backbone"], model)
    with ExitStack() as stack:
        log: StepLog | ShadowBranch
        if asked["level"] == "shadow":
            log = ShadowBranch(asked, model, batches, loss)
            stack.enter_context(log.watch())
        else:
            log = StepLog(asked, model)
        yield log.step
    evidence.update(log.finish())


@contextmanager
def record_loop(
    instructions: Values,
    model: torch.nn.Module,
    *,
    batches: Iterable[Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
) -> Iterator[dict[str, Tensor]]:
    """Wrap a plain torch loop. The dict is full when the block ends; send it with the update.

    `instructions` is what `Guard.instructions` returned, and `model` already holds the global
    state. The shadow branch reuses the loop's batches if it calls the model with `labels`.
    Otherwise it needs `batches`, and `loss(batch)` unless they hold `input_ids` and `labels`.
    """
    evidence: dict[str, Tensor] = {}
    with recorder(instructions, model, evidence, batches, loss) as step:
        listener = {id(parameter) for parameter in model.parameters()}, step
        _listen_to_optimizers()
        _listeners.append(listener)
        try:
            yield evidence
        finally:
            _listeners.remove(listener)


@contextmanager
def record_training(instructions: Values, training: Training) -> Iterator[dict[str, Tensor]]:
    """Attach to whatever the toolkit shows of a client's training."""
    trainer = training.trainer
    if trainer is None:
        with record_loop(instructions, training.model, batches=training.batches) as evidence:
            yield evidence
        return

    from fedsafe_plugins.defenses.safe_fedllm.callback import EvidenceCallback

    callback = EvidenceCallback(instructions)
    trainer.add_callback(callback)
    try:
        yield callback.evidence
    finally:
        trainer.remove_callback(callback)
        callback.abandon()


@cache
def _listen_to_optimizers() -> None:
    """One hook for the process: torch's list of hooks can't change while another thread steps."""

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for watched, step in tuple(_listeners):
            groups = optimizer.param_groups
            if any(id(parameter) in watched for group in groups for parameter in group["params"]):
                step()

    register_optimizer_step_post_hook(after_step)
