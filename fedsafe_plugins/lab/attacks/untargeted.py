"""Attacks on accuracy. mu and sigma are over the attackers' own, honestly trained changes."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_plugins.lab.attacks.base import Attack


class SignFlip(Attack):
    """Each attacker sends its change reversed."""

    def craft(self, changes: Tensor, per_round: int) -> Tensor:
        return -changes


class InnerProduct(Attack):
    """All send -epsilon x mu. Xie et al., Fall of Empires, UAI 2020."""

    epsilon: float = Field(default=5, gt=0)

    def craft(self, changes: Tensor, per_round: int) -> Tensor:
        return (-self.epsilon * changes.mean(dim=0)).expand_as(changes)


class Overshoot(Attack):
    """Each adds `length` x mu / |mu| to its change: what FedRACE's code runs as IPMA."""

    length: float = Field(default=10, gt=0)

    def craft(self, changes: Tensor, per_round: int) -> Tensor:
        return changes + self.length * torch.nn.functional.normalize(changes.mean(dim=0), dim=0)


class LittleIsEnough(Attack):
    """All send mu + z x sigma. Baruch et al., A Little Is Enough, NeurIPS 2019."""

    z: float = 1.5

    def craft(self, changes: Tensor, per_round: int) -> Tensor:
        if len(changes) == 1:
            return changes
        return (changes.mean(dim=0) + self.z * changes.std(dim=0)).expand_as(changes)


class MinMax(Attack):
    """All send mu - gamma x p, as far out as the widest gap between their own changes allows.

    Shejwalkar and Houmansadr, Manipulating the Byzantine, NDSS 2021.
    """

    direction: Literal["mean", "sign", "std"] = "mean"

    def craft(self, changes: Tensor, per_round: int) -> Tensor:
        if len(changes) == 1:
            return changes
        mu = changes.mean(dim=0)
        p = {"sign": mu.sign(), "mean": mu, "std": changes.std(dim=0)}[self.direction]
        p = torch.nn.functional.normalize(p, dim=0)
        widest = torch.pdist(changes).max()
        # The largest root of |mu - u - gamma p| = widest, for each change u.
        along = (mu - changes) @ p
        roots = along + (along**2 + widest**2 - (mu - changes).square().sum(dim=1)).sqrt()
        return (mu - roots.min() * p).expand_as(changes)
