"""Simulated clients: who holds what, who is sampled, how they train, and how they score."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedsafe_hooks import State
from fedsafe_plugins.lab.model_building import add_adapter, build_model
from fedsafe_plugins.lab.setting import Scanner, Setting
from fedsafe_plugins.lab.sites import deal, scan, upload
from fedsafe_plugins.lab.tasks import Examples, Task
from fedsafe_plugins.lab.training import Recipe, Step, fit, outputs_of


class Federation:
    """Clients 0 to `attackers` - 1 are the adversary's. All randomness follows from the seed."""

    def __init__(
        self, setting: Setting, task: Task, seed: int, folder: Path = Path(), shuffled: bool = False
    ) -> None:
        self.setting = setting
        self.task = task
        self.seed = seed
        order = torch.randperm(setting.clients, generator=self.generator(0, 0, len(task.train[1])))
        self.ids = list(map(str, order.tolist() if shuffled else range(setting.clients)))
        """What the guard calls each client. With `shuffled`, no id gives an attacker away."""
        self._shards = deal(task, setting, seed)
        self.model = build_model(setting, task, seed, folder)
        if setting.pretrain:
            recipe = replace(self._recipe(1, None), epochs=setting.pretrain_epochs)
            fit(self.model, self._take(self._shards.pretraining), recipe, self.generator())
        if setting.lora:
            self.model = add_adapter(self.model, setting.lora, seed)
        parameters = self.model.named_parameters(remove_duplicate=False)
        self._frozen = {key for key, parameter in parameters if not parameter.requires_grad}
        self.initial_state = self._snapshot(self.model)
        self.trained: dict[object, State] = {}
        """Recent results of training, for other runs of this federation to reuse."""

    def cohort(self, round: int) -> list[int]:
        """The clients sampled in a round, less any that hold no data or haven't joined yet."""
        order = torch.randperm(self.setting.clients, generator=self.generator(round))
        return sorted(
            client
            for client in order[: self.setting.per_round].tolist()
            if len(self._shards.clients[client]) and self.setting.site(client).joins <= round
        )

    def examples(self, client: int | None) -> Examples:
        """A client's own data. None stands for the server."""
        return self._take(self._shards.server) if client is None else self._examples[client]

    def generator(self, *purpose: int) -> torch.Generator:
        """Randomness that doesn't depend on what else has been drawn, so that runs pair up."""
        entropy = np.random.SeedSequence([self.seed, len(purpose), *purpose]).generate_state(1)
        return torch.Generator().manual_seed(int(entropy[0]))

    def load(self, state: State) -> nn.Module:
        """The one model that all clients share, holding `state`."""
        self.model.load_state_dict(state, strict=False)
        return self.model

    def train(
        self,
        state: State,
        examples: Examples,
        round: int,
        client: int | None,
        step: Step | None = None,
        model: nn.Module | None = None,
    ) -> State:
        """What a client sends after training from `state`, in `model` or in the shared one."""
        model = self.model if model is None else model
        model.load_state_dict(state, strict=False)
        generator = self.generator(round, self.setting.clients if client is None else client)
        fit(model, examples, self._recipe(round, client), generator, step)
        return upload(self._snapshot(model), state, self.setting.site(client), generator)

    def accuracy(self, state: State, examples: Examples | None = None) -> float:
        """The share of `examples` that get their label, or else the score on the test set.

        A regression's score is R², and never below 0.
        """
        inputs, labels = examples or self.task.test
        scores = _scores(outputs_of(self.load(state), inputs), labels)
        return self._mean(scores, labels, balanced=self.setting.balanced and examples is None)

    def site_accuracies(self, state: State) -> list[float]:
        """Each client's score on the test set, through its scanner and with its mix of classes."""
        model, labels = self.load(state), self.task.test[1]
        scores = {x: _scores(outputs_of(model, seen), labels) for x, seen in self._views.items()}
        return [
            self._mean(
                scores[self.setting.site(client).scanner], labels, self.setting.balanced, own
            )
            for client, (_, own) in enumerate(self._examples)
            if len(own)
        ]

    def _mean(
        self, scores: Tensor, labels: Tensor, balanced: bool, own: Tensor | None = None
    ) -> float:
        weights = torch.ones(len(labels))
        if balanced or (own is not None and not self.task.regression):
            weights /= labels.bincount()[labels]
            if own is not None and not balanced:
                weights *= own.bincount(minlength=self.task.classes)[labels]
        return float((scores @ weights / weights.sum()).nan_to_num(0).clamp(min=0))

    @cached_property
    def _examples(self) -> list[Examples]:
        return [
            (scan(inputs, self.setting.site(client).scanner, self.generator(0, client)), labels)
            for client, (inputs, labels) in enumerate(map(self._take, self._shards.clients))
        ]

    @cached_property
    def _views(self) -> dict[Scanner, Tensor]:
        scanners = {self.setting.site(client).scanner for client in range(self.setting.clients)}
        return {x: scan(self.task.test[0], x, self.generator(0)) for x in scanners}

    def _take(self, rows: Tensor) -> Examples:
        return self.task.train[0][rows], self.task.train[1][rows]

    def _recipe(self, round: int, client: int | None) -> Recipe:
        setting, site = self.setting, self.setting.site(client)
        rate = (site.learning_rate or setting.learning_rate) * setting.decay ** (round - 1)
        return Recipe(
            "lbfgs" if setting.model == "logistic" else site.optimizer or setting.optimizer,
            rate / 10 if setting.drop_at and round >= setting.drop_at else rate,
            site.epochs or setting.epochs,
            setting.batch_size,
            setting.balanced,
        )

    def _snapshot(self, model: nn.Module) -> dict[str, Tensor]:
        return {key: x.clone() for key, x in model.state_dict().items() if key not in self._frozen}


def _scores(outputs: Tensor, labels: Tensor) -> Tensor:
    """[examples]: 1 for a right answer and 0 for a wrong one, or terms whose mean is R²."""
    if labels.is_floating_point():
        return 1 - (outputs[:, 0] - labels).square() / labels.var(correction=0)
    predicted = outputs.argmax(dim=1) if outputs.shape[1] > 1 else outputs[:, 0] > 0
    return (predicted == labels).float()
