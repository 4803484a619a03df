"""Telling base models apart, whatever their precision."""

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError, State
from fedsafe_plugins.models.llm.lora import plain_key

SAMPLED_MATRICES = 16
SAMPLED_VALUES = 64
# bfloat16 rounds a value by at most 0.4%.
TOLERANCE = 0.005


def fingerprint(model: torch.nn.Module) -> dict[str, Tensor]:
    """A few values from a few frozen matrices, spread over the model."""
    matrices = list(_frozen_matrices(model).items())
    stride = len(matrices) // SAMPLED_MATRICES + 1
    return {name: _sample(matrix) for name, matrix in matrices[::stride]}


def check_backbone(expected: State, model: torch.nn.Module) -> None:
    """Refuse a model whose weights differ from a fingerprint. Quantised ones can't be compared."""
    matrices = _frozen_matrices(model) if expected else {}
    for name in sorted(expected.keys() & matrices.keys()):
        found, wanted = _sample(matrices[name]), expected[name]
        if found.shape != wanted.shape or (found - wanted).norm() > TOLERANCE * wanted.norm():
            raise ConfigError(
                f"The probe was trained on another base model ({name} differs), and would miss "
                "attacks on this one. Make one for this model with `fedsafe probe train`."
            )


def _frozen_matrices(model: torch.nn.Module) -> dict[str, Tensor]:
    return {
        plain_key(name).replace(".base_layer.", "."): weight
        for name, weight in model.named_parameters()
        if type(weight) is torch.nn.Parameter
        and weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and weight.ndim == 2
        and not (weight.requires_grad or weight.is_meta or "lora_" in name)
    }


def _sample(matrix: Tensor) -> Tensor:
    return matrix[0, :SAMPLED_VALUES].to("cpu", torch.float32, copy=True)
