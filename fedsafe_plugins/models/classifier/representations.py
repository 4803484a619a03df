"""The client's evidence: where each of its classes lies at the input of the last layer."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedsafe_hooks import Changes, Evidence, FedSafeError
from fedsafe_plugins.models.batches import labelled, run
from fedsafe_plugins.models.borrowing import borrowed
from fedsafe_plugins.models.classifier.deviance import shared_classes
from fedsafe_plugins.models.classifier.head import Head

REPRESENTATIONS = "fedrace.representations"
COUNTS = "fedrace.counts"
# Accomplices can be most of a class's holders. Their claim must not overflow everybody's logits.
MAX_REPRESENTATION = 1e9


def class_representations(model: nn.Module, batches: Iterable[Any]) -> dict[str, Tensor]:
    """Eq. 9, for any classifier that ends in `nn.Linear`. Call it before local training.

    Batches are `(inputs, labels)` pairs, or dicts with a `labels` or `label` entry. The model,
    its modes and torch's random state are left as they were.
    """
    sums = torch.zeros(())
    with torch.no_grad(), borrowed(model), _watching_linears(model) as last:
        for inputs, labels in labelled(batches, next(model.parameters()).device):
            output = run(model, inputs)
            if last and last["input"].ndim == 3 and hasattr(output, "logits"):
                last["input"] = _pooled(last["input"], last["output"], output.logits)
            if not last or last["input"].shape[:-1] != labels.shape:
                raise FedSafeError(
                    "FedRACE needs a classifier that ends in an nn.Linear, "
                    "with one feature vector and one class index for each example."
                )
            sums = sums + class_sums(last["input"], labels, last["layer"].out_features)
    return as_evidence(sums)


def class_sums(representations: Tensor, labels: Tensor, logits: int) -> Tensor:
    """[classes, d + 1]: each class's summed representations, then its number of examples."""
    classes = max(logits, 2)
    if labels.min() < 0 or labels.max() >= classes:
        raise FedSafeError(f"Labels must lie in 0 to {classes - 1}, the last layer's classes.")
    rows = nn.functional.pad(representations.float(), (0, 1), value=1.0)
    return rows.new_zeros(classes, rows.shape[1]).index_add_(0, labels, rows)


def as_evidence(sums: Tensor) -> dict[str, Tensor]:
    """Turn `class_sums` into means and counts. A class that the client lacks has a count of 0."""
    counts = sums[:, -1].cpu()
    return {
        REPRESENTATIONS: sums[:, :-1].cpu() / counts.clamp(min=1)[:, None],
        COUNTS: counts.long(),
    }


def evidence_problem(evidence: Evidence, head: Head) -> str | None:
    """On the server: say why a client's representations, if it sent any, don't fit the head."""
    if REPRESENTATIONS not in evidence and COUNTS not in evidence:
        return None
    shapes = {REPRESENTATIONS: (head.classes, head.features), COUNTS: (head.classes,)}
    for name, shape in shapes.items():
        if name not in evidence or evidence[name].shape != shape:
            return f"{name} must have shape {shape}, to fit the `head` {head.name!r}"
    if evidence[REPRESENTATIONS].float().abs().max() > MAX_REPRESENTATION:
        return f"{REPRESENTATIONS} holds a value beyond {MAX_REPRESENTATION:.0e}"
    if evidence[COUNTS].float().min() < 0:
        return f"{COUNTS} holds a negative count"
    return None


def stack_evidence(changes: Changes) -> tuple[Tensor, Tensor] | None:
    """Of the clients that sent any: representations [m, C, d], and which classes they have.

    A class that too few of them have counts as absent. None if that leaves no class.
    """
    layout = changes.layout
    sent = [update.evidence for update in changes.updates if REPRESENTATIONS in update.evidence]
    if not sent:
        return None
    representations, counts = (
        torch.stack([evidence[name].detach().to(layout.device, layout.dtype) for evidence in sent])
        for name in (REPRESENTATIONS, COUNTS)
    )
    has_class = shared_classes(counts > 0)
    return (representations, has_class) if has_class.any() else None


def _pooled(features: Tensor, scores: Tensor, logits: Tensor) -> Tensor:
    """A decoder's classifier scores every token, and returns one token's scores as its logits."""
    if logits.ndim != 2:
        return features
    tokens = (scores - logits[:, None]).abs().sum(dim=2).argmin(dim=1)
    return features[torch.arange(len(tokens), device=tokens.device), tokens]


@contextmanager
def _watching_linears(model: nn.Module) -> Iterator[dict[str, Any]]:
    """Keep the last linear layer that ran, with its input and output."""
    last: dict[str, Any] = {}

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        last.update(layer=layer, input=inputs[0], output=output)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_hook(keep))
        yield last
