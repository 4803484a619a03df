"""Reading the labelled batches of a user's data loader."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import FedSafeError

Inputs = Tensor | Mapping[str, Tensor]

_LABEL_KEYS = ("labels", "label", "targets", "target")


def split(batch: Any, device: torch.device) -> tuple[Inputs, Tensor]:
    """The inputs and labels of a pair or a dict, on `device`.

    A dict's labels are under `label(s)` or `target(s)`. Others, such as `fine_label`, are no input.
    """
    if isinstance(batch, Mapping) and (found := [key for key in _LABEL_KEYS if key in batch]):
        inputs = {
            key: value
            for key, value in batch.items()
            if not key.endswith(_LABEL_KEYS) and isinstance(value, Tensor)
        }
        labels = batch[found[0]]
    elif isinstance(batch, tuple | list) and len(batch) == 2:
        inputs, labels = batch
    else:
        raise FedSafeError("A batch must be (inputs, labels), or a dict with a 'labels' entry.")
    labels = torch.as_tensor(labels).to(device)
    if isinstance(inputs, Mapping):
        return {key: value.to(device) for key, value in inputs.items()}, labels
    return torch.as_tensor(inputs).to(device), labels


def labelled(batches: Iterable[Any], device: torch.device) -> Iterator[tuple[Inputs, Tensor]]:
    """Yield a classifier's inputs and class indices, on `device`."""
    empty = True
    for inputs, labels in (split(batch, device) for batch in batches):
        if not labels.numel():  # Poisson sampling may draw nobody
            continue
        if not torch.equal(labels, labels.long().to(labels.dtype)):
            raise FedSafeError("Labels must be class indices, as for a classifier.")
        empty = False
        yield inputs, labels.flatten().long()
    if empty:
        raise FedSafeError("There are no batches. Pass a loader that hasn't been used up.")


def is_text(batch: Any) -> bool:
    """Whether a batch is a record of text, or a batch of such records, with no tensor in it."""
    return isinstance(batch, Mapping) and not any(hasattr(x, "shape") for x in batch.values())


def run(model: Callable[..., Any], inputs: Inputs) -> Any:
    """Call a model on a tensor, on a dict's only entry, or on its entries by name."""
    if not isinstance(inputs, Mapping):
        return model(inputs)
    if len(inputs) == 1:
        return model(*inputs.values())
    try:
        inspect.signature(getattr(model, "forward", model)).bind(**inputs)
    except TypeError:
        raise FedSafeError(
            f"The model doesn't take a batch's entries {list(inputs)} by name. "
            "Pass batches of (inputs, labels)."
        ) from None
    return model(**inputs)
