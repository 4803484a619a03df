"""Simulated clients: who holds what, who is sampled, and how they train."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from fedsafe_hooks import ConfigError, State
from fedsafe_plugins.defenses.fedrace import HStatNet, train_two_step
from fedsafe_plugins.lab.tasks import Data, Examples, Task

LEARNING_RATE_DECAY = 0.98


class Setting(Data):
    """A task and its federation. The defaults are those of the FedRACE paper, but for `rounds`."""

    model: Literal["hstat", "mlp", "cnn"] = "hstat"
    width: int = Field(default=256, ge=2)
    clients: int = Field(default=64, ge=2)
    attackers: int = Field(default=16, ge=0)
    per_round: int = Field(default=16, ge=1)
    alpha: float = Field(default=0.5, gt=0)
    rounds: int = Field(default=25, ge=1)
    epochs: int = Field(default=3, ge=1)
    batch_size: int = Field(default=128, ge=2)
    learning_rate: float = Field(default=1e-3, gt=0)

    @model_validator(mode="after")
    def _fits(self) -> "Setting":
        if self.per_round > self.clients or self.attackers >= self.clients:
            raise ConfigError("`clients` must be at least `per_round`, and more than `attackers`.")
        return self

    @property
    def source(self) -> Data:
        """The part that decides the examples."""
        return Data(**self.model_dump(include=set(Data.model_fields)))


class Federation:
    """Clients 0 to `attackers` - 1 are the adversary's. All randomness follows from the seed."""

    def __init__(self, setting: Setting, task: Task, seed: int) -> None:
        self.setting = setting
        self.task = task
        self.seed = seed
        self._shards = task.split(setting.clients, setting.alpha, seed)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model = _build_model(setting, task)
        self.initial_state = self._snapshot()

    def cohort(self, round: int) -> list[int]:
        """The clients sampled in a round, less any that hold no data."""
        order = torch.randperm(self.setting.clients, generator=self.generator(round))
        return sorted(c for c in order[: self.setting.per_round].tolist() if len(self._shards[c]))

    def examples(self, client: int) -> Examples:
        """A client's own data."""
        inputs, labels = self.task.train
        return inputs[self._shards[client]], labels[self._shards[client]]

    def generator(self, *purpose: int) -> torch.Generator:
        """Randomness that doesn't depend on what else has been drawn, so that runs pair up."""
        entropy = np.random.SeedSequence([self.seed, len(purpose), *purpose]).generate_state(1)
        return torch.Generator().manual_seed(int(entropy[0]))

    def load(self, state: State) -> nn.Module:
        """The one model that all clients share, holding `state`."""
        self.model.load_state_dict(state)
        return self.model

    def train(self, state: State, examples: Examples, round: int, client: int) -> dict[str, Tensor]:
        """One client's local training, from `state`."""
        setting, model = self.setting, self.load(state).train()
        generator = self.generator(round, client)
        rate = setting.learning_rate * LEARNING_RATE_DECAY ** (round - 1)
        if isinstance(model, HStatNet):
            train_two_step(
                model,
                [examples],
                epochs=setting.epochs,
                batch_size=setting.batch_size,
                learning_rate=rate,
                generator=generator,
            )
            return self._snapshot()
        inputs, labels = examples
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        batches = -(-len(labels) // setting.batch_size)
        for _ in range(setting.epochs):
            for batch in torch.randperm(len(labels), generator=generator).tensor_split(batches):
                nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
                optimizer.step()
                optimizer.zero_grad()
        return self._snapshot()

    def accuracy(self, state: State, examples: Examples) -> float:
        """The share of `examples` that get their label under `state`."""
        with torch.no_grad():
            predicted = self.load(state).eval()(examples[0]).argmax(dim=1)
        return float((predicted == examples[1]).float().mean())

    def _snapshot(self) -> dict[str, Tensor]:
        return {key: tensor.clone() for key, tensor in self.model.state_dict().items()}


def _build_model(setting: Setting, task: Task) -> nn.Module:
    example, width = task.train[0][0], setting.width
    if setting.model == "hstat":
        return HStatNet(None, task.classes, features=example.numel(), dim=width)
    if setting.model == "mlp":
        body = [nn.Flatten(), nn.Linear(example.numel(), width), nn.ReLU()]
    elif example.dim() == 3:
        body = [*_convolution(len(example), 8), nn.MaxPool2d(2)]
        body += [*_convolution(8, 16), nn.AdaptiveMaxPool2d(2)]
        body += [nn.Flatten(), nn.Linear(64, width), nn.ReLU()]
    else:
        raise ConfigError("`model: cnn` trains on pixels. Give it images and no `encoder`.")
    return nn.Sequential(*body, nn.Linear(width, task.classes))


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
