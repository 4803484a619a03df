"""A model's loss on the user's batches, for defenses that are given no function of their own."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsafe_plugins.models.batches import run, split


def batch_loss(model: nn.Module, batch: Any) -> tuple[Tensor, int]:
    """The mean loss on one batch, and its number of examples.

    A model that takes `labels`, as Hugging Face's do, gives its own loss. Otherwise it is the
    cross-entropy for class indices, and the squared error for any other targets.
    """
    inputs, labels = split(batch, next(model.parameters()).device)
    if isinstance(inputs, Mapping) and "labels" in inspect.signature(model.forward).parameters:
        return model(**inputs, labels=labels).loss, len(labels)
    output = run(model, inputs)
    output = getattr(output, "logits", output).float()
    if output.numel() != labels.numel():
        loss = functional.cross_entropy(output, labels.long().view_as(output[:, 0]))
    elif not labels.is_floating_point() or ((labels == 0) | (labels == 1)).all():
        loss = functional.binary_cross_entropy_with_logits(output, labels.view_as(output).float())
    else:
        loss = functional.mse_loss(output, labels.view_as(output).float())
    return loss, len(labels)


def mean_loss(model: nn.Module, batches: Iterable[Any]) -> float:
    """The mean loss over all examples."""
    with torch.no_grad():
        losses = [batch_loss(model, batch) for batch in batches]
    return sum(float(loss) * count for loss, count in losses) / sum(count for _, count in losses)
