"""Attacks on accuracy. mu and sigma are over the attackers' own, honestly trained changes."""

from statistics import NormalDist
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from fedsafe_plugins.lab.attacks.adversary import Adversary
from fedsafe_plugins.lab.attacks.base import Attack


class SignFlip(Attack):
    """Each attacker sends its change reversed."""

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        return -changes


class InnerProduct(Attack):
    """All send -epsilon x mu. Xie et al., Fall of Empires, UAI 2020."""

    epsilon: float = Field(default=5, gt=0)

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        return (-self.epsilon * changes.mean(dim=0)).expand_as(changes)


class Overshoot(Attack):
    """Each adds `length` x mu / |mu| to its change: what FedRACE's code runs as IPMA."""

    length: float = Field(default=10, gt=0)

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        return changes + self.length * normalize(changes.mean(dim=0), dim=0)


class LittleIsEnough(Attack):
    """All send mu + z x sigma. Baruch et al., A Little Is Enough, NeurIPS 2019."""

    z: float = 1.5

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        if len(changes) == 1:
            return changes
        return (changes.mean(dim=0) + self.z * changes.std(dim=0)).expand_as(changes)


class MinMax(Attack):
    """All send mu - gamma x p, as far out as the widest gap between their own changes allows.

    Shejwalkar and Houmansadr, Manipulating the Byzantine, NDSS 2021.
    """

    direction: Literal["mean", "sign", "std"] = "mean"

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        if len(changes) == 1:
            return changes
        mu = changes.mean(dim=0)
        p = {"sign": mu.sign(), "mean": mu, "std": changes.std(dim=0)}[self.direction]
        p = normalize(p, dim=0)
        return (mu - self.reach(changes, p) * p).expand_as(changes)

    def reach(self, changes: Tensor, p: Tensor) -> Tensor:
        """gamma, for a direction p of length 1."""
        mu, widest = changes.mean(dim=0), torch.pdist(changes).max()
        # The largest root of |mu - u - gamma p| = widest, for each change u.
        along = (mu - changes) @ p
        roots = along + (along**2 + widest**2 - (mu - changes).square().sum(dim=1)).sqrt()
        return roots.min()


class MinSum(MinMax):
    """As Min-Max, but the bound is on the sum of the squared distances to their own changes.

    That sum is at most the largest that one of those changes has. From the same paper.
    """

    def reach(self, changes: Tensor, p: Tensor) -> Tensor:
        # Any x has the sum n x |x - mu|^2 plus a constant, so x may go as far from mu as they do.
        return (changes - changes.mean(dim=0)).norm(dim=1).max()


class PoisonedFL(Attack):
    """All send c x |g| x s * v / |v|, for the last global step g and fixed random signs s.

    v is the absolute value of g, less their own last update at the length of g. Every `period`
    rounds, c falls to 0.7 of itself, but not below 0.5, unless significantly more than half of the
    model's values have moved in the direction of s.

    Xie et al., Model Poisoning Attacks to Federated Learning via Multi-Round Consistency,
    CVPR 2025.
    """

    scale: float = Field(default=8, gt=0, description="c at the start")
    period: int = Field(default=50, ge=1)

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        memory, step = adversary.memory, adversary.last_step
        if not step.any():
            return memory["sent"].to(changes).expand_as(changes) if "sent" in memory else changes
        if "signs" not in memory:
            memory["signs"] = 2.0 * torch.randint(2, step.shape, generator=adversary.generator) - 1
            memory |= {"scale": self.scale, "sent": torch.zeros_like(step)}
        signs, own = memory["signs"].to(step), normalize(memory["sent"].to(step), dim=0)
        self._adjust_scale(signs, adversary)
        sizes = normalize((step - step.norm() * own).abs(), dim=0)
        memory["sent"] = memory["scale"] * step.norm() * signs * sizes
        return memory["sent"].expand_as(changes)

    def _adjust_scale(self, signs: Tensor, adversary: Adversary) -> None:
        memory, layout = adversary.memory, adversary.layout
        if adversary.round < memory.get("next_test", 0):
            return
        weights = layout.flatten(layout.global_state)
        if "tested" in memory:
            # A one-sided sign test at the 1% level.
            agreement = (weights - memory["tested"].to(weights)).sign() @ signs
            if agreement < NormalDist().inv_cdf(0.99) * len(signs) ** 0.5:
                memory["scale"] = max(0.5, 0.7 * memory["scale"])
        memory |= {"tested": weights, "next_test": adversary.round + self.period}


class FreeRider(Attack):
    """Contribute nothing: send the last global step back, with `noise` to look like training.

    Lin et al., Free-riders in Federated Learning: Attacks and Defenses, 2019.
    """

    noise: float = Field(default=1, ge=0, description="this many times the step's norm")

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        return adversary.last_step.expand_as(changes)
