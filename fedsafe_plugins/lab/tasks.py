"""A task as the simulator needs it: model inputs, and pixels to put triggers on."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import ConfigError, Options
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.lab.encoders import Encoder, Pixels
from fedsafe_plugins.lab.sources import Part, read_source, take

Examples = tuple[Tensor, Tensor]

VOCABULARY = 600
"""How many word ids there are. No text has `UNUSED_WORD` in it, so that can be a trigger."""
PADDING, UNKNOWN_WORD, UNUSED_WORD = range(3)


class Data(Options):
    """Where a task's examples come from."""

    data: str = "digits"
    pixels: str | None = Field(default=None, description="raw images, if `data` holds features")
    encoder: str | None = None
    image_size: int = Field(default=224, ge=8)
    classes: int | None = Field(default=None, ge=2, description="keep only the first so many")
    regression: bool = Field(default=False, description="the labels are numbers to predict")
    examples: int | None = Field(default=None, ge=2, description="draw so many to train on")
    test_examples: int | None = Field(default=None, ge=2, description="draw so many to test on")
    tokens: int | None = Field(default=None, ge=1, description="read text as so many word ids")


@dataclass(frozen=True, eq=False)
class Task:
    """Inputs with class indices or target values, to train on and to test on."""

    train: Examples
    test: Examples
    images: tuple[Part, Part] | None
    encoder: Encoder

    @property
    def regression(self) -> bool:
        return self.train[1].is_floating_point()

    @cached_property
    def classes(self) -> int:
        """How many there are, and 1 for a regression."""
        return 1 if self.regression else int(max(self.train[1].max(), self.test[1].max())) + 1

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any example or label, and with the encoder."""
        examples = [tensor.numpy() for tensor in (*self.train, *self.test)]
        return joblib.hash([examples, self.images, self.encoder.fingerprint])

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

    def inputs(items: Any) -> Tensor:
        if isinstance(items, list):
            if not (data.tokens or data.encoder):
                raise ConfigError(
                    f"{data.data} holds text. Give the task an `encoder`, or `tokens`."
                )
            return _word_ids(items, parts[0][0], data.tokens) if data.tokens else encoder(items)
        if data.tokens:
            return torch.tensor(items[:, : data.tokens].astype(np.int64))
        return encoder(items) if _are_images(items) else torch.tensor(items.astype(np.float32))

    given = parts[0][0]
    is_text = isinstance(given, list) or (given.ndim == 2 and given.dtype.kind in "iu")
    if data.tokens and (data.encoder or not is_text):
        raise ConfigError(
            "`tokens` is for text or word ids, with no `encoder`. Remove one of them."
        )
    if images and not _are_images(images[0][0]):
        raise ConfigError(
            f"`pixels` must name images with values from 0 to 255, not {data.pixels}."
        )
    if _are_images(given):
        images = parts
    train, test = ((inputs(items), torch.tensor(labels)) for items, labels in parts)
    return Task(train, test, images, encoder)


def _are_images(items: object) -> bool:
    return isinstance(items, np.ndarray) and items.ndim == 4 and items.dtype == np.uint8


def _read(source: str, data: Data, folder: Path) -> tuple[Part, Part]:
    train, test = read_source(source, folder, data.image_size)
    names = np.unique(train[1])[: data.classes]
    if data.regression and (data.classes or names.dtype.kind not in "fiu"):
        raise ConfigError("A regression needs numbers as labels in an .npz file, and no `classes`.")
    if not data.regression and names.dtype.kind == "f" and (names != names.round()).any():
        raise ConfigError(f"The labels of {source} are not classes. Set `regression: true`.")
    if not (data.regression or data.classes) and (unknown := np.setdiff1d(test[1], names)).size:
        logger.warning(
            "fedsafe: %s has no training example of class %s, so it isn't tested",
            source,
            unknown[0],
        )

    def numbered(items: object, given: object, most: int | None) -> Part:
        labels = np.asarray(given)
        kept = np.flatnonzero(data.regression | np.isin(labels, names))
        if most:
            kept = np.random.default_rng(0).permutation(kept)[:most]
        if data.regression:
            return take(items, kept), labels[kept].astype(np.float32)
        return take(items, kept), np.searchsorted(names, labels[kept])

    return numbered(*train, data.examples), numbered(*test, data.test_examples)


def _word_ids(texts: Sequence[str], training_texts: Sequence[str], length: int) -> Tensor:
    """[texts, length]: the commonest words of the training texts have ids of their own."""

    def words(text: str) -> list[str]:
        return re.findall(r"\w+", text.casefold()) or [""]

    counts = Counter(word for text in training_texts for word in words(text))
    first = UNUSED_WORD + 1
    ids = {word: i for i, (word, _) in enumerate(counts.most_common(VOCABULARY - first), first)}
    rows = ([ids.get(word, UNKNOWN_WORD) for word in words(text)] for text in texts)
    return torch.tensor([(row + [PADDING] * length)[:length] for row in rows])
