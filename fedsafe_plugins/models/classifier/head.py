"""Finding a classifier's last linear layer from its state alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import ConfigError, Layout, Plugin, State, Text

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
    def description(self) -> str:
        """For the log."""
        layout = "features, classes" if self.transposed else "classes, features"
        return f"{self.name!r}, of {self.classes} classes, stored as [{layout}]"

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


class ReadsHead(Plugin):
    """The options of a defense that reads the last layer."""

    head: Text | None = Field(
        default=None, description="the last layer's key prefix; None: found from the state"
    )
    transposed: bool | None = Field(
        default=None, description="its matrix is [features, classes]; None: found from the state"
    )

    def judged_head(self, layout: Layout) -> Head:
        """The last layer, which must be among the tensors that are judged."""
        head = find_head(layout.global_state, self.head, self.transposed)
        if head.weight not in layout.columns:
            raise ConfigError(f"the last layer, {head.name!r}, is excluded. List `auto` instead.")
        return head


def find_head(state: State, name: str | None, transposed: bool | None = None) -> Head:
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
    [head] = found
    if transposed is None or transposed == head.transposed:
        return head
    if head.bias and head.outputs != head.features:
        raise ConfigError(f"by its bias, {head.name!r} lies the other way. Leave `transposed` out.")
    return _layer(state, head.weight, head.bias, transposed)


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
    # Where tensors are only numbered, JAX's sorted trees put each bias before its kernel.
    bias_first = state[keys[0]].dim() == 1 and state[keys[-1]].dim() == 2
    neighbours = ["", *keys[:-1]] if bias_first else [*keys[1:], ""]
    found: list[tuple[str, str | None, bool | None]] = []
    for key, neighbour in zip(keys, neighbours, strict=True):
        tensor = state[key]
        if tensor.dim() != 2 or not tensor.is_floating_point() or "lora_" in key:
            continue
        prefix, dot, leaf = key.rpartition(".")
        bias = f"{prefix}{dot}bias" if leaf in ("weight", "kernel") else neighbour
        fits = [bias in state and list(state[bias].shape) == [size] for size in tensor.shape]
        # Keras and Flax store [features, outputs]. Of a square matrix the shapes don't tell.
        transposed = {"weight": False, "kernel": True}.get(leaf)
        found.append((key, bias if any(fits) else None, fits[1] if sum(fits) == 1 else transposed))
    usual = any(transposed for *_, transposed in found)
    return [_layer(state, key, bias, usual if way is None else way) for key, bias, way in found]


def _layer(state: State, key: str, bias: str | None, transposed: bool) -> Head:
    outputs, features = state[key].shape[:: -1 if transposed else 1]
    return Head(key, bias, outputs, features, transposed)
