"""The two small fitted networks. `benchmarks/auto_fit` writes their weights."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from fedsafe_plugins.defenses.auto.features import NAMES, VIEWS
from fedsafe_plugins.storage.codec import unpack

FITTED = Path(__file__).with_name("fitted.safetensors")
HARMS = ("untargeted", "wrong_labels", "backdoor")
INPUTS = [f"{name} {view}" for view in VIEWS for name in NAMES]


@dataclass(frozen=True)
class Network:
    """One hidden layer, from a reply's features to a score for each of `HARMS`."""

    columns: Tensor
    """Which of `INPUTS` it reads."""
    centre: Tensor
    scale: Tensor
    hidden: Tensor
    hidden_bias: Tensor
    output: Tensor
    output_bias: Tensor

    def standardise(self, features: Tensor) -> Tensor:
        """[n, inputs]. What wasn't measured counts as usual, and no one input can decide alone."""
        inputs = (features.flatten(1)[:, self.columns] - self.centre) / self.scale
        return inputs.nan_to_num(0).div(2).asinh().mul(2).clamp(-6, 6)

    def scores(self, inputs: Tensor) -> Tensor:
        """[n, harms], from standardised inputs."""
        return (inputs @ self.hidden.T + self.hidden_bias).relu() @ self.output.T + self.output_bias

    def contributions(self, inputs: Tensor, harm: int) -> Tensor:
        """[inputs]: what each of one reply's inputs adds to a score, as gradient x input."""
        active = inputs @ self.hidden.T + self.hidden_bias > 0
        return (self.output[harm] * active) @ self.hidden * inputs


@cache
def load_network(name: str) -> Network:
    """`updates` reads the updates alone, and `representations` also what `fedrace` asks for."""
    saved = unpack(FITTED.read_bytes())[name]
    columns = torch.tensor([INPUTS.index(each) for each in saved.pop("inputs")])
    return Network(columns, **{key: values.float() for key, values in saved.items()})
