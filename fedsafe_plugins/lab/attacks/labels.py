"""Attacks that train on wrong labels."""

from abc import abstractmethod

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import ConfigError
from fedsafe_plugins.lab.attacks.adversary import Adversary
from fedsafe_plugins.lab.attacks.base import Attack
from fedsafe_plugins.lab.tasks import Examples, Task


class Relabelling(Attack):
    """Train on the labels that `relabel` gives. Success is a test example that gets one."""

    @abstractmethod
    def relabel(self, labels: Tensor, task: Task) -> Tensor:
        """The labels that the attackers train on."""

    def poison(self, examples: Examples, client: int, adversary: Adversary) -> Examples:
        return examples[0], self.relabel(examples[1], adversary.task)

    def goal(self, adversary: Adversary, test: bool) -> Examples | None:
        task = adversary.task
        inputs, labels = task.test if test else task.train
        wanted = self.relabel(labels, task)
        return None if task.regression else (inputs[wanted != labels], wanted[wanted != labels])


class LabelFlip(Relabelling):
    """Relabel the first `share` of the classes, class c as c + classes // 2.

    In a regression, the lowest `share` of the targets are mirrored about the mean.

    Tolpegin et al., Data Poisoning Attacks Against Federated Learning Systems, ESORICS 2020.
    """

    share: float = Field(default=0.1, gt=0, le=0.5)

    def relabel(self, labels: Tensor, task: Task) -> Tensor:
        if task.regression:
            return labels.where(
                labels > task.train[1].quantile(self.share), _mirrored(labels, task)
            )
        sources = max(1, round(self.share * task.classes))
        return labels + (labels < sources) * (task.classes // 2)


class LabelSwap(Relabelling):
    """Swap the labels of two classes, as a site with a wrong code table would.

    In a regression, every target is mirrored about the mean.
    """

    classes: tuple[int, int] = (0, 1)

    def prepare(self, task: Task) -> None:
        first, second = sorted(self.classes)
        if not 0 <= first < second < max(2, task.classes):
            raise ConfigError(f"`classes` must be two different classes below {task.classes}.")

    def relabel(self, labels: Tensor, task: Task) -> Tensor:
        if task.regression:
            return _mirrored(labels, task)
        return (sum(self.classes) - labels).where(
            torch.isin(labels, torch.tensor(self.classes)), labels
        )


def _mirrored(targets: Tensor, task: Task) -> Tensor:
    return 2 * task.train[1].mean() - targets
