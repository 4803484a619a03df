"""HStat-Net's local training (FedRACE, section 3.1), with the paper's settings as defaults."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fedsafe_plugins.defenses.fedrace.hstat import HStatNet
from fedsafe_plugins.models.batches import labelled, run
from fedsafe_plugins.models.classifier.representations import as_evidence, class_sums

TRIPLET_MARGIN = 0.1


def train_two_step(
    model: HStatNet,
    batches: Iterable[Any],
    *,
    epochs: int = 3,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    generator: torch.Generator | None = None,
) -> dict[str, Tensor]:
    """Train the task net on cross-entropy, then the statistical net on the triplet loss.

    `batches` is read once, and the frozen features are kept for every epoch. Returns the
    evidence for the server: class representations under the statistical net as it was received.
    """
    features, labels = _extract(model, batches)
    schedule = (epochs, batch_size, learning_rate, generator)
    evidence = _fit_task(model, features, labels, *schedule)
    _minimise(
        model.statistical, lambda r, y: triplet_loss(r, y, generator), features, labels, *schedule
    )
    return evidence


def fit_task_net(
    model: HStatNet,
    batches: Iterable[Any],
    *,
    epochs: int = 1,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    generator: torch.Generator | None = None,
) -> dict[str, Tensor]:
    """Fit the task net alone, as a new client does on a trained statistical net.

    Returns the same evidence as `train_two_step`.
    """
    return _fit_task(model, *_extract(model, batches), epochs, batch_size, learning_rate, generator)


def triplet_loss(
    representations: Tensor, labels: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """Eq. 4, with each anchor's positive and negative drawn at random from its batch.

    An anchor that has no positive or no negative there adds nothing.
    """
    same = labels[:, None] == labels
    # The highest draw under each mask is a uniform choice; 0 means that there was none.
    draws = torch.rand(same.shape, generator=generator).to(labels.device).add_(1).fill_diagonal_(0)
    positive, negative = (draws * same).max(dim=1), (draws * ~same).max(dim=1)
    near, far = (
        (representations - representations.index_select(0, pick.indices)).square().sum(dim=1)
        for pick in (positive, negative)
    )
    return ((near - far + TRIPLET_MARGIN).relu() * (positive.values * negative.values > 0)).sum()


def _extract(model: HStatNet, batches: Iterable[Any]) -> tuple[Tensor, Tensor]:
    pairs = [(run(model.extract, x), y) for x, y in labelled(batches, model.task.weight.device)]
    return torch.cat([z for z, _ in pairs]), torch.cat([y for _, y in pairs])


def _fit_task(
    model: HStatNet, features: Tensor, labels: Tensor, *schedule: Any
) -> dict[str, Tensor]:
    with torch.no_grad():
        representations = model.statistical(features)
    evidence = as_evidence(class_sums(representations, labels, model.task.out_features))
    _minimise(model.task, nn.CrossEntropyLoss(reduction="sum"), representations, labels, *schedule)
    return evidence


def _minimise(
    net: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    inputs: Tensor,
    labels: Tensor,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    generator: torch.Generator | None,
) -> None:
    optimizer = torch.optim.AdamW(
        net.parameters(), lr=learning_rate, fused=torch.__version__ >= "2.4"
    )
    for _ in range(epochs):
        for batch in torch.randperm(len(labels), generator=generator).split(batch_size):
            loss(net(inputs[batch]), labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
