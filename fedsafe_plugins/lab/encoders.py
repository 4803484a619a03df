"""Frozen encoders for images and text, with their outputs cached on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsafe_plugins.defenses.fedrace.hstat import HubExtractor

Pixels = NDArray[np.uint8]
"""Images as [count, height, width, channels]."""

BATCH = 64


@dataclass(frozen=True)
class Encoder:
    """A Hugging Face model by name or folder. With no name, images stay pixels in [-1, 1]."""

    name: str | None
    image_size: int
    cache: Path | None

    def __call__(self, items: Pixels | Sequence[str]) -> Tensor:
        if self.name is None:
            return torch.tensor(items).permute(0, 3, 1, 2) / 127.5 - 1
        encode = joblib.Memory(self.cache, verbose=0).cache(_encode)
        return torch.from_numpy(encode(self.name, self.image_size, items))


def _encode(name: str, image_size: int, items: Pixels | Sequence[str]) -> NDArray[np.float32]:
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
    return torch.cat(features).numpy()


def _image_inputs(images: Pixels, size: int, processor: Any) -> dict[str, Tensor]:
    pixels = torch.tensor(images).permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 255
    pixels = torch.nn.functional.interpolate(pixels, size, mode="bicubic").clamp(0, 1)
    mean, std = torch.tensor([processor.image_mean, processor.image_std])[..., None, None]
    return {"pixel_values": (pixels - mean) / std}
