"""A classification task as the simulator needs it: model inputs, and pixels to put triggers on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import joblib
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import ConfigError, Options
from fedsafe_plugins.lab.encoders import Encoder, Pixels
from fedsafe_plugins.lab.sources import Part, read_source, take

Examples = tuple[Tensor, Tensor]


class Data(Options):
    """Where a task's examples come from."""

    data: str = "digits"
    pixels: str | None = Field(default=None, description="raw images, if `data` holds features")
    encoder: str | None = None
    image_size: int = Field(default=224, ge=8)
    classes: int | None = Field(default=None, ge=2, description="keep only the first so many")


@dataclass(frozen=True, eq=False)
class Task:
    """Inputs and class indices, to train on and to test on."""

    train: Examples
    test: Examples
    images: tuple[Part, Part] | None
    encoder: Encoder

    @property
    def classes(self) -> int:
        return int(self.train[1].max()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any example or label, and with the encoder."""
        examples = [tensor.numpy() for tensor in (*self.train, *self.test)]
        return joblib.hash([examples, self.images, self.encoder.fingerprint])

    def split(self, clients: int, alpha: float, seed: int) -> list[Tensor]:
        """Each client's indices, with every class dealt out in Dirichlet(alpha) proportions."""
        random = np.random.default_rng(seed)
        labels = self.train[1].numpy()
        owners = np.empty_like(labels)
        for label in range(self.classes):
            members = labels == label
            shares = random.dirichlet([alpha] * clients)
            owners[members] = random.choice(clients, members.sum(), p=shares)
        return [torch.from_numpy(np.flatnonzero(owners == client)) for client in range(clients)]

    def stamped(self, stamp: Callable[[Pixels], Pixels], *, test: bool, count: int) -> Examples:
        """Up to `count` images, altered by `stamp` before they pass through the encoder."""
        if self.images is None:
            raise ConfigError("A pixel trigger needs images. Give the task `pixels` and `encoder`.")
        images, labels = self.images[test]
        chosen = np.random.default_rng(0).permutation(len(labels))[:count]
        return self.encoder(stamp(images[chosen])), torch.tensor(labels[chosen])


@lru_cache(maxsize=2)
def load_task(data: Data, folder: Path, cache: Path | None = None) -> Task:
    """Read and encode a task. Paths are relative to `folder`."""
    encoder = Encoder(data.encoder, data.image_size, cache)
    parts = _read(data.data, data, folder)
    images = _read(data.pixels, data, folder) if data.pixels else None

    def inputs(items: object) -> Tensor:
        if isinstance(items, np.ndarray) and items.ndim == 2:
            return torch.tensor(items).float()
        if isinstance(items, list) and not data.encoder:
            raise ConfigError(f"{data.data} holds text. Give the task an `encoder`.")
        return encoder(items)  # type: ignore[arg-type]

    if getattr(parts[0][0], "ndim", 0) == 4:
        images = parts
    train, test = ((inputs(items), torch.tensor(labels)) for items, labels in parts)
    return Task(train, test, images, encoder)


def _read(source: str, data: Data, folder: Path) -> tuple[Part, Part]:
    parts = read_source(source, folder, data.image_size)
    names = np.unique(parts[0][1])[: data.classes]

    def numbered(items: object, labels: object) -> Part:
        kept = np.flatnonzero(np.isin(np.asarray(labels), names))
        return take(items, kept), np.searchsorted(names, np.asarray(labels)[kept])

    return numbered(*parts[0]), numbered(*parts[1])
