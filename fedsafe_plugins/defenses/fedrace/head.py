"""Finding a classifier's last linear layer from its state alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError, Layout, State

_USUAL_NAMES = {"head", "classifier", "fc", "score", "output", "out", "task"}


@dataclass(frozen=True)
class Head:
    """A linear layer: the keys of its weight and bias, and its size."""

    weight: str
    bias: str | None
    outputs: int
    features: int
    transposed: bool

    @property
    def name(self) -> str:
        """The key prefix, or the weight's key where tensors are only numbered."""
        return self.weight.rpartition(".")[0] or self.weight

    @property
    def classes(self) -> int:
        """One logit stands for two classes."""
        return max(self.outputs, 2)

    def read(self, states: Sequence[State], layout: Layout) -> tuple[Tensor, Tensor]:
        """Each state's weights [n, classes, features] and biases [n, classes]."""

        def trained(key: str) -> Tensor:
            tensors = [state[key].detach().to(layout.device, layout.dtype) for state in states]
            return torch.stack(tensors)

        weights = trained(self.weight).mT if self.transposed else trained(self.weight)
        biases = trained(self.bias) if self.bias else torch.zeros_like(weights[..., 0])
        if self.outputs == 1:
            # sigmoid(z) is the softmax of (0, z).
            return torch.cat([0 * weights, weights], 1), torch.cat([0 * biases, biases], 1)
        return weights, biases


def find_head(state: State, name: str | None) -> Head:
    """The layer called `name`, or else the only one that can be the last."""
    layers = _linear_layers(state)
    if not layers:
        raise ConfigError("the model has no linear layer to inspect. List another defense.")
    if name is not None:
        found = [layer for layer in layers if name.rstrip(".") in (layer.name, layer.weight)]
    else:
        found = _last_layers(layers)
    if len(found) != 1:
        problem = f"no linear layer is called {name!r}" if name else "the last layer is ambiguous"
        choices = ", ".join(layer.name for layer in (found or layers)[-8:])
        raise ConfigError(f"{problem}. Set `head` to its key prefix, such as one of: {choices}.")
    return found[0]


def _last_layers(layers: list[Head]) -> list[Head]:
    # A state lists layers as they were defined, which need not be how they run. But an inner
    # layer's output is as wide as another's input.
    ends = [
        layer
        for layer in layers
        if not any(other.features == layer.outputs for other in layers if other is not layer)
    ]
    if len(ends) == 1:
        return ends
    if len(layers) > 1 and layers[-1].features == layers[-2].outputs:
        return layers[-1:]
    return [end for end in ends if end.name.rpartition(".")[2] in _USUAL_NAMES] or ends


def _linear_layers(state: State) -> list[Head]:
    keys = list(state)
    layers = []
    for key, following in zip(keys, [*keys[1:], None], strict=True):
        tensor = state[key]
        if tensor.dim() != 2 or not tensor.is_floating_point() or "lora_" in key:
            continue
        rows, columns = tensor.shape
        prefix, dot, leaf = key.rpartition(".")
        bias = f"{prefix}{dot}bias" if leaf in ("weight", "kernel") else following
        if bias not in state or list(state[bias or ""].shape) not in ([rows], [columns]):
            bias = None
        # Keras and Flax store [features, outputs].
        transposed = leaf == "kernel" or (bias is not None and len(state[bias]) != rows)
        outputs, features = (columns, rows) if transposed else (rows, columns)
        layers.append(Head(key, bias, outputs, features, transposed))
    return layers
