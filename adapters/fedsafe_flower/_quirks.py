"""What some of Flower's own rules need, lest one client crash them or privacy be weakened."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any

import torch

from fedsafe_flower._metrics import is_count
from fedsafe_flower._reply import Native, Reply
from fedsafe_flower._wire import decode, encode
from fedsafe_plugins import State


def for_privacy(
    kept: Sequence[Reply[Native]], received: Sequence[Reply[Native]], state: State, equal: bool
) -> list[Reply[Native]]:
    """Replies for a central-DP wrapper, whose noise assumes that every sampled client counts.

    A dropped reply becomes a zero update, which any client might have sent, so the guarantee
    holds. `equal` is for a wrapper with an accountant, which raises on unequal counts.
    """
    by_id = {reply.id: reply for reply in kept}
    typical = median_low(reply.count for reply in kept)
    handed = []
    for original in received:
        reply = by_id.get(original.id)
        own = original.metrics if reply else {}
        tensors = decode(reply.arrays) if reply else dict(state)
        reply = reply or replace(original, metrics=kept[0].metrics, count=typical)
        # Adaptive clipping noises a count of these bits, so none may be copied from another client.
        bits = {k: type(x)(own.get(k) == 1) for k, x in reply.metrics.items() if "norm_bit" in k}
        handed.append(
            replace(
                reply,
                arrays=_clippable(tensors, state),
                metrics={**reply.metrics, **bits},
                count=typical if equal else reply.count,
            )
        )
    return handed


def for_qfedavg(
    replies: Sequence[Reply[Native]], state: State, strategy: Any, ratio: float | None
) -> list[Reply[Native]]:
    """Replies for QFedAvg, which weighs by loss**q: that claim gets the example count's cap."""
    key = strategy.train_loss_key
    losses: list[Any] = [reply.metrics.get(key) for reply in replies]
    if not (valid := [loss for loss in losses if is_count(loss)]):
        return list(replies)
    typical = median_low(valid)
    cap = typical * ratio ** (1 / max(strategy.q, 0.1)) if ratio else float("inf")
    # It raises on integer arrays. These add nothing to its step, and are put right afterwards.
    buffers = {k: encode(old.double()) for k, old in state.items() if not old.is_floating_point()}
    return [
        replace(
            reply,
            arrays={**reply.arrays, **buffers},
            # A negative loss would make the model NaN.
            metrics={**reply.metrics, key: min(loss, cap) if loss in (0, *valid) else typical},
        )
        for reply, loss in zip(replies, losses, strict=True)
    ]


def _clippable(tensors: dict[str, torch.Tensor], state: State) -> dict[str, bytes]:
    """Flower's clipping raises on integer arrays, and divides by the change's norm."""
    floats = [key for key, old in state.items() if old.is_floating_point() and old.numel()]
    if not any((tensors[key] - state[key]).square().any() for key in floats):
        nudged = tensors[floats[0]] = state[floats[0]].contiguous().clone()
        first = nudged.view(-1)[:1]
        first += torch.finfo(first.dtype).eps * first.abs().clamp(min=1)
    return {k: encode(x if x.is_floating_point() else x.double()) for k, x in tensors.items()}
