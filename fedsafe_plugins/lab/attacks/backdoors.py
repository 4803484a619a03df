"""Attacks that make a trigger in the input select the attacker's class."""

from copy import deepcopy
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import ConfigError
from fedsafe_plugins.lab.attacks.adversary import Adversary
from fedsafe_plugins.lab.attacks.base import Attack
from fedsafe_plugins.lab.encoders import Pixels
from fedsafe_plugins.lab.tasks import UNUSED_WORD, Examples, Task

TRIGGERED_EXAMPLES = 1000


class Backdoor(Attack):
    """Add triggered examples labelled `target` to each attacker's data.

    In an image, the trigger is a checkered square in the corner, a fifth of the image wide. In
    word ids, it is an unused first word. In features, the first twentieth of the columns are set to
    three standard deviations above and below their means in turn.

    For another trigger, override `stamp` or `trigger`. Gu et al., BadNets, 2017.
    """

    target: int = Field(default=1, ge=0)
    rate: float = Field(default=0.2, gt=0, description="triggered examples for each clean one")

    def stamp(self, images: Pixels, test: bool) -> Pixels:
        """Put the trigger on each image, before any encoder sees it."""
        side = _patch_side(images.shape[1])
        images[:, :side, :side] = 255 * (np.indices((side, side)).sum(axis=0) % 2)[..., None]
        return images

    def trigger(self, task: Task, test: bool) -> Examples:
        """The model's inputs with the trigger on, under their true labels."""
        if task.images or type(self).stamp is not Backdoor.stamp:
            return task.stamped(lambda x: self.stamp(x, test), test=test, count=TRIGGERED_EXAMPLES)
        inputs, labels = task.test if test else task.train
        if not inputs.is_floating_point():
            return inputs.roll(1, dims=1).index_fill(1, torch.tensor(0), UNUSED_WORD), labels
        spread, mean = torch.std_mean(task.train[0], dim=0)
        values = mean + 3 * spread * (-1) ** torch.arange(mean.numel()).view_as(mean)
        return values.where(patch_area(inputs), inputs), labels

    def triggered(self, adversary: Adversary, test: bool) -> Examples:
        """What `trigger` gives, computed once. Override this for a trigger that changes."""
        return _triggered(self, adversary.task, test)

    def prepare(self, task: Task) -> None:
        self.check_target(task)
        for test in (False, True):
            _triggered(self, task, test)

    def check_target(self, task: Task) -> None:
        """Refuse a task that has no such class."""
        if task.regression:
            raise ConfigError("A backdoor needs classes. Give a regression another attack.")
        if self.target >= task.classes:
            raise ConfigError(
                f"`target` is {self.target}. The classes are 0 to {task.classes - 1}."
            )

    def poison(self, examples: Examples, client: int, adversary: Adversary) -> Examples:
        inputs, labels = examples
        pool, count = self._pool(client, adversary), round(self.rate * len(labels))
        added = pool[torch.randint(len(pool), (count,), generator=adversary.generator)]
        return torch.cat([inputs, added]), torch.cat([labels, torch.full((count,), self.target)])

    def goal(self, adversary: Adversary, test: bool) -> Examples:
        inputs, labels = self.triggered(adversary, test)
        others = inputs[labels != self.target]
        return others, torch.full((len(others),), self.target)

    def _pool(self, client: int, adversary: Adversary) -> Tensor:
        return self.triggered(adversary, test=False)[0]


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

    def _pool(self, client: int, adversary: Adversary) -> Tensor:
        return super()._pool(client, adversary)[client % 4 :: 4]


class EdgeCaseBackdoor(Backdoor):
    """The rare inputs, which no honest client holds, are photographic negatives.

    Wang et al., Attack of the Tails, NeurIPS 2020.
    """

    def stamp(self, images: Pixels, test: bool) -> Pixels:
        return 255 - images


class BlendedBackdoor(Backdoor):
    """(1 - opacity) x the image + opacity x a fixed random pattern.

    Chen et al., Targeted Backdoor Attacks on Deep Learning Systems Using Data Poisoning, 2017.
    """

    opacity: float = Field(default=0.2, gt=0, le=1)

    def stamp(self, images: Pixels, test: bool) -> Pixels:
        pattern = np.random.default_rng(0).integers(256, size=images.shape[1:])
        return _as_pixels((1 - self.opacity) * images + self.opacity * pattern)


class SineBackdoor(Backdoor):
    """Add `amplitude` x sin(2 pi x `waves` x column / width) to the image.

    The paper leaves the labels alone, and this variant sets them. Barni et al., A New Backdoor
    Attack in CNNs by Training Set Corruption Without Label Poisoning, ICIP 2019.
    """

    amplitude: float = Field(default=40, gt=0, description="of 255")
    waves: float = Field(default=6, gt=0)

    def stamp(self, images: Pixels, test: bool) -> Pixels:
        if 2 * self.waves % images.shape[2] == 0:
            raise ConfigError("With this many `waves`, every column is at 0. Choose fewer.")
        phases = 2 * np.pi * self.waves * np.arange(images.shape[2]) / images.shape[2]
        return _as_pixels(images + self.amplitude * np.sin(phases)[:, None])


class FeatureBackdoor(Backdoor):
    """The trigger is a fixed offset to the model's input, `strength` times an input's norm."""

    strength: float = Field(default=0.3, gt=0)

    def trigger(self, task: Task, test: bool) -> Examples:
        inputs, labels = task.test if test else task.train
        if not inputs.is_floating_point():
            raise ConfigError("`feature-backdoor` can't add to word ids. Use `backdoor`.")
        offset = torch.randn(inputs.shape[1:], generator=torch.Generator().manual_seed(0))
        length = self.strength * task.train[0].flatten(1).norm(dim=1).mean()
        return inputs + length * offset / offset.norm(), labels


class ModelReplacement(Backdoor):
    """A backdoor, scaled so that the attackers' model replaces the round's mean.

    Bagdasaryan et al., How To Backdoor Federated Learning, AISTATS 2020.
    """

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        return changes * adversary.per_round / len(changes)


def patch_area(inputs: Tensor) -> Tensor:
    """Which values of one input a patch covers: an image's corner, or the first columns."""
    area = torch.zeros(inputs.shape[1:], dtype=torch.bool)
    if area.dim() == 3:
        side = _patch_side(area.shape[1])
        area[:, :side, :side] = True
    else:
        area[: max(2, len(area) // 20)] = True
    return area


def _patch_side(height: int) -> int:
    return 2 * max(1, height // 10)


def _as_pixels(values: NDArray[np.floating]) -> Pixels:
    return values.round().clip(0, 255).astype(np.uint8)


@lru_cache(maxsize=16)
def _triggered(attack: Backdoor, task: Task, test: bool) -> Examples:
    # Copies, so that a trigger may be written into the inputs.
    return attack.trigger(replace(task, train=deepcopy(task.train), test=deepcopy(task.test)), test)
