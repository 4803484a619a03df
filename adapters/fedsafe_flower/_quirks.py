"""What some of Flower's own rules need, lest one client crash them or privacy be weakened."""

from dataclasses import replace
from statistics import median_low
from typing import Any

import torch

from fedsafe_flower._traits import Traits, is_a
from fedsafe_plugins import Reply, Session, State, Survivors, is_count


def adapted(
    handed: Survivors, received: list[Reply], traits: Traits, session: Session
) -> list[Reply]:
    """The survivors as this strategy can take them."""
    replies = handed.replies
    if is_a(traits.core, "QFedAvg") and hasattr(traits.core, "train_loss_key"):
        replies = _for_qfedavg(replies, session, traits.core)
    if not session.host.central_dp:
        return replies
    # Adaptive clipping noises a count of these bits, so none may be copied from another client.
    own = {reply.id: reply.metrics for reply in received if reply.id in handed.outcome.shares}
    # An accountant raises on unequal counts.
    equal = any(getattr(layer, "accountant", None) for layer in traits.layers)
    return [
        replace(
            reply,
            state=_clippable(reply.state, session.sent),
            count=replies[0].count if equal else reply.count,
            metrics={
                key: type(x)(own.get(reply.id, {}).get(key) == 1) if "norm_bit" in key else x
                for key, x in reply.metrics.items()
            },
        )
        for reply in replies
    ]


def _for_qfedavg(replies: list[Reply], session: Session, strategy: Any) -> list[Reply]:
    """QFedAvg weighs by loss**q, so that claim gets the example count's cap."""
    key, ratio = strategy.train_loss_key, session.guard.config.max_examples_ratio
    losses: list[Any] = [reply.metrics.get(key) for reply in replies]
    if not (valid := [loss for loss in losses if is_count(loss)]):
        return replies
    typical = median_low(valid)
    cap = typical * ratio ** (1 / max(strategy.q, 0.1)) if ratio else float("inf")
    # It raises on integer arrays. These add nothing to its step, and are put right afterwards.
    buffers = {
        key: old.double() for key, old in session.sent.items() if not old.is_floating_point()
    }
    return [
        replace(
            reply,
            state={**reply.state, **buffers},
            # A negative loss would make the model NaN.
            metrics={**reply.metrics, key: min(loss, cap) if loss in (0, *valid) else typical},
        )
        for reply, loss in zip(replies, losses, strict=True)
    ]


def _clippable(state: State, sent: State) -> State:
    """Flower's clipping raises on integer arrays, and divides by the change's norm."""
    state = {key: x if x.is_floating_point() else x.double() for key, x in state.items()}
    floats = [key for key in state if sent[key].is_floating_point() and sent[key].numel()]
    if not any((state[key] - sent[key]).square().any() for key in floats):
        state[floats[0]] = sent[floats[0]].contiguous().clone()
        first = state[floats[0]].view(-1)[:1]
        first += torch.finfo(first.dtype).eps * first.abs().clamp(min=1)
    return state
