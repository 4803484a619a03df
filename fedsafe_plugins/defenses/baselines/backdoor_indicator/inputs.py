"""Out-of-distribution inputs: reading the operator's, or making some from clean examples."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError
from fedsafe_plugins.models.batches import Inputs, split

Entries = dict[str, Tensor]
"""A model's inputs by name, each with one row per example. A lone tensor has the name ""."""

# These describe the form of a text, and a model may fail if they are random.
_STRUCTURE = ("mask", "token_type_ids", "position_ids", "lengths")


def first_inputs(source: Any, most: int) -> Entries:
    """Up to `most` inputs, on the CPU, from one batch or from many. Labels are dropped.

    Batches whose examples have another shape than the first one's are passed over.
    """
    is_pair = isinstance(source, tuple) and len(source) == 2 and hasattr(source[1], "shape")
    is_batch = is_pair or isinstance(source, Mapping) or hasattr(source, "shape")
    batches: Iterable[Any] = [source] if is_batch else source
    found: list[Entries] = []
    count = 0
    for entries in map(_entries, batches):
        if rows(entries) and (not found or _shapes(entries) == _shapes(found[0])):
            found.append(entries)
            count += rows(entries)
        if count >= most:
            break
    if not found:
        raise ConfigError("the batches hold no inputs")
    return {key: torch.cat([entries[key][:most] for entries in found])[:most] for key in found[0]}


def scrambled(examples: Entries, count: int, generator: torch.Generator) -> Entries:
    """`count` inputs that are valid for the model, and unlike any real example.

    Each feature is drawn by itself, with equal chances, from the distinct values that it has in the
    examples. So token ids and category codes stay valid. In an image, a pixel is drawn from its
    whole channel.
    """
    donors = torch.randint(rows(examples), (count,), generator=generator)
    return {
        key: values[donors] if key.endswith(_STRUCTURE) else _drawn(values, count, generator)
        for key, values in examples.items()
    }


def rows(entries: Entries) -> int:
    """The number of examples."""
    return len(next(iter(entries.values())))


def for_model(entries: Entries, like: Tensor) -> Inputs:
    """The inputs on a parameter's device, with their floating-point entries in its type."""
    return {
        key: x.to(like.device, like.dtype if x.is_floating_point() else x.dtype)
        for key, x in entries.items()
    }


def _drawn(values: Tensor, count: int, generator: torch.Generator) -> Tensor:
    shape = values.shape[1:]
    is_image = values.ndim > 3
    features = values.transpose(0, 1).flatten(1) if is_image else values.reshape(len(values), -1).T
    ordered = features.sort(dim=1).values
    is_new = torch.ones_like(ordered, dtype=torch.bool)
    is_new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    # The rank of each value among the distinct ones, counted from 1.
    ranks = is_new.cumsum(dim=1).contiguous()
    each = count * shape.numel() // len(features)
    picks = torch.rand(len(features), each, generator=generator) * ranks[:, -1:]
    places = torch.searchsorted(ranks, (picks.long() + 1).minimum(ranks[:, -1:]))
    drawn = ordered.gather(1, places).view(len(features), count, -1)
    return drawn.transpose(0, 1).reshape(count, *shape).contiguous()


def _entries(batch: Any) -> Entries:
    if isinstance(batch, Mapping):
        batch = {"labels": 0, **batch}
    else:
        batch = (batch[0] if isinstance(batch, tuple | list) else batch, 0)
    inputs, _ = split(batch, torch.device("cpu"))
    entries = inputs if isinstance(inputs, Mapping) else {"": inputs}
    return {key: x.detach() for key, x in entries.items()}


def _shapes(entries: Entries) -> dict[str, torch.Size]:
    return {key: x.shape[1:] for key, x in entries.items()}
