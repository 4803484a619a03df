"""Attacks that bend some predictions and leave accuracy alone."""

from functools import lru_cache

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsafe_plugins.lab.attacks.base import Attack
from fedsafe_plugins.lab.encoders import Pixels
from fedsafe_plugins.lab.tasks import Examples, Task

TRIGGERED_IMAGES = 1000


class LabelFlip(Attack):
    """Relabel the first `share` of the classes, class c as c + classes // 2.

    Tolpegin et al., Data Poisoning Attacks Against Federated Learning Systems, ESORICS 2020.
    """

    share: float = Field(default=0.1, gt=0, le=0.5)

    def poison(
        self, examples: Examples, task: Task, client: int, generator: torch.Generator
    ) -> Examples:
        inputs, labels = examples
        return inputs, labels + self._is_source(labels, task) * (task.classes // 2)

    def goal(self, task: Task) -> Examples:
        inputs, labels = task.test
        source = self._is_source(labels, task)
        return inputs[source], labels[source] + task.classes // 2

    def _is_source(self, labels: Tensor, task: Task) -> Tensor:
        return labels < max(1, round(self.share * task.classes))


class Backdoor(Attack):
    """Add triggered images labelled `target` to each attacker's data.

    The trigger is a checkered square in the corner, a fifth of the image wide. Gu et al.,
    BadNets, 2017.
    """

    target: int = Field(default=1, ge=0)
    rate: float = Field(default=0.2, gt=0, description="triggered examples for each clean one")

    def prepare(self, task: Task) -> None:
        for test in (False, True):
            _triggered(self, task, test=test)

    def poison(
        self, examples: Examples, task: Task, client: int, generator: torch.Generator
    ) -> Examples:
        inputs, labels = examples
        pool = self._pool(task, client)
        added = pool[
            torch.randint(len(pool), (round(self.rate * len(labels)),), generator=generator)
        ]
        return torch.cat([inputs, added]), torch.cat(
            [labels, torch.full((len(added),), self.target)]
        )

    def goal(self, task: Task) -> Examples:
        inputs, labels = _triggered(self, task, test=True)
        others = inputs[labels != self.target]
        return others, torch.full((len(others),), self.target)

    def trigger(self, task: Task, test: bool) -> Examples:
        """Examples with the trigger on, under their true labels."""
        return task.stamped(lambda x: self.stamp(x, test), test=test, count=TRIGGERED_IMAGES)

    def stamp(self, images: Pixels, test: bool) -> Pixels:
        """Put the trigger on each image."""
        side = 2 * max(1, images.shape[1] // 10)
        images[:, :side, :side] = 255 * (np.indices((side, side)).sum(axis=0) % 2)[..., None]
        return images

    def _pool(self, task: Task, client: int) -> Tensor:
        return _triggered(self, task, test=False)[0]


class DistributedBackdoor(Backdoor):
    """Each attacker trains on one of four strips; the test shows all four.

    Xie et al., DBA: Distributed Backdoor Attacks, ICLR 2020.
    """

    def stamp(self, images: Pixels, test: bool) -> Pixels:
        high, wide = max(1, images.shape[1] // 16), images.shape[2] // 4
        for part in range(4):
            top, left = part // 2 * 2 * high, part % 2 * (wide + high)
            images[
                slice(None) if test else slice(part, None, 4), top : top + high, left : left + wide
            ] = 255
        return images

    def _pool(self, task: Task, client: int) -> Tensor:
        return super()._pool(task, client)[client % 4 :: 4]


class EdgeCaseBackdoor(Backdoor):
    """The rare inputs, which no honest client holds, are photographic negatives.

    Wang et al., Attack of the Tails, NeurIPS 2020.
    """

    def stamp(self, images: Pixels, test: bool) -> Pixels:
        return 255 - images


class FeatureBackdoor(Backdoor):
    """The trigger is a fixed offset to the model's input, `strength` times an input's norm."""

    strength: float = Field(default=0.3, gt=0)

    def trigger(self, task: Task, test: bool) -> Examples:
        inputs, labels = task.test if test else task.train
        offset = torch.randn(inputs.shape[1:], generator=torch.Generator().manual_seed(0))
        length = self.strength * task.train[0].flatten(1).norm(dim=1).mean()
        return inputs + length * offset / offset.norm(), labels


class ModelReplacement(Backdoor):
    """A backdoor, scaled so that the attackers' model replaces the round's mean.

    Bagdasaryan et al., How To Backdoor Federated Learning, AISTATS 2020.
    """

    def craft(self, changes: Tensor, per_round: int) -> Tensor:
        return changes * per_round / len(changes)


@lru_cache(maxsize=16)
def _triggered(attack: Backdoor, task: Task, test: bool) -> Examples:
    return attack.trigger(task, test)
