"""From LoRA tensors to the vectors that a probe reads and that clients report."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedsafe_hooks import ConfigError, State
from fedsafe_plugins.models.llm.lora import factor_of, layer_of, no_lora, plain_keys

# Bounds the memory of probe training whatever the adapter's size. A cosine moves by about 0.002.
MAX_FEATURES = 1 << 18


def feature_keys(state: State, layers: Iterable[int] | None = None) -> list[str]:
    """The plain keys of the B matrices of some layers, or of all, in the state's order."""
    keys = [key for key in plain_keys(state) if factor_of(key) == "B"]
    if not keys:
        raise no_lora(state)
    if layers is None:
        return keys
    wanted, adapted = set(layers), {layer_of(key) for key in keys}
    if not wanted or wanted - adapted:
        raise ConfigError(
            f"The probe can't read layers {sorted(wanted)}. Choose among those with LoRA: "
            f"{sorted(layer for layer in adapted if layer is not None)}."
        )
    return [key for key in keys if layer_of(key) in wanted]


def features(matrices: Sequence[Tensor], width: int = MAX_FEATURES) -> Tensor:
    """Eq. 2: the matrices end to end in float32, sketched if that is more than `width` values."""
    device = matrices[0].device
    with torch.no_grad():
        return sketch(torch.cat([matrix.to(device).ravel() for matrix in matrices]).float(), width)


def unit(rows: Tensor) -> Tensor:
    """Appendix A: each row over its length, in float64 so that no scale overflows. 0 stays 0."""
    rows = rows.cpu().double()
    for order in (torch.inf, 2):
        rows = (rows / torch.linalg.vector_norm(rows, order, -1, keepdim=True)).nan_to_num_(0)
    return rows


def sketch(rows: Tensor, width: int) -> Tensor:
    """Shorten the last axis to `width`, keeping inner products to about 1 / sqrt(width).

    A count sketch: value i is added to slot i mod width, under a fixed pseudo-random sign.
    """
    size = rows.shape[-1]
    if size <= width:
        return rows
    signed = rows * _signs(size, rows.device)
    rest = size % width
    slots = signed[..., : size - rest].unflatten(-1, (-1, width)).sum(dim=-2)
    slots[..., :rest] += signed[..., size - rest :]
    return slots


@lru_cache(maxsize=8)
def _signs(size: int, device: torch.device) -> Tensor:
    # Probe files and clients depend on these. A hash, unlike torch's generator, never changes.
    stream = hashlib.shake_128(f"safe-fedllm/{size}".encode()).digest(size // 8 + 1)
    bits = np.unpackbits(np.frombuffer(stream, np.uint8), count=size)
    return torch.from_numpy(bits.astype(np.int8) * 2 - 1).to(device)
