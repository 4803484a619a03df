"""Frozen encoders for images and text, with their outputs cached on disk."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsafe_hooks import ConfigError
from fedsafe_plugins.defenses.fedrace.hstat import HubExtractor
from fedsafe_plugins.lab.fingerprints import files_fingerprint, fingerprint
from fedsafe_plugins.storage.codec import read_file, write_file

Pixels = NDArray[np.uint8]
"""Images as [count, height, width, channels]."""

BATCH = 64
FEATURES_FORMAT, FEATURES_VERSION = "feature cache", 1


@dataclass(frozen=True)
class Encoder:
    """A Hugging Face model by name or folder. With no name, images stay pixels in [-1, 1]."""

    name: str | None
    image_size: int
    cache: Path | None

    def __call__(self, items: Pixels | Sequence[str]) -> Tensor:
        if self.name is None:
            return torch.tensor(items).permute(0, 3, 1, 2) / 127.5 - 1
        if self.cache is None:
            return _encode(self.name, self.image_size, items)
        path = self.cache / f"{fingerprint([self.fingerprint, joblib.hash(items)])}.safetensors"
        if not path.exists():
            features = _encode(self.name, self.image_size, items)
            write_file(path, FEATURES_FORMAT, FEATURES_VERSION, {"features": features})
        return read_file(path, FEATURES_FORMAT, FEATURES_VERSION)["features"]

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the model's files or hub revision, and with the code that runs it."""
        code = files_fingerprint([Path(__file__), Path(inspect.getfile(HubExtractor))])
        return fingerprint([self.name and _model_version(self.name), self.image_size, code])


def _model_version(name: str) -> str:
    from transformers.utils import cached_file

    if Path(name).is_dir():
        return files_fingerprint([Path(name)])
    try:
        # The hub's cache keeps each revision in a folder that is named after its commit.
        return Path(cached_file(name, "config.json")).parent.name
    except (OSError, ValueError) as error:
        raise ConfigError(f"Can't load the encoder {name!r}: {error}") from error


def _encode(name: str, image_size: int, items: Pixels | Sequence[str]) -> Tensor:
    from transformers import AutoProcessor

    device = "cuda" if torch.cuda.is_available() else "cpu"
    extractor = HubExtractor(name).eval().to(device)
    processor = AutoProcessor.from_pretrained(name)
    features = []
    for start in range(0, len(items), BATCH):
        batch = items[start : start + BATCH]
        if isinstance(batch, np.ndarray):
            inputs = _image_inputs(
                batch, image_size, getattr(processor, "image_processor", processor)
            )
        else:
            inputs = processor(list(batch), padding=True, truncation=True, return_tensors="pt")
        with torch.no_grad():
            features.append(
                extractor(**{key: value.to(device) for key, value in inputs.items()})
                .flatten(1)
                .float()
                .cpu()
            )
    return torch.cat(features)


def _image_inputs(images: Pixels, size: int, processor: Any) -> dict[str, Tensor]:
    pixels = torch.tensor(images).permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 255
    pixels = torch.nn.functional.interpolate(pixels, size, mode="bicubic").clamp(0, 1)
    mean, std = torch.tensor([processor.image_mean, processor.image_std])[..., None, None]
    return {"pixel_values": (pixels - mean) / std}
