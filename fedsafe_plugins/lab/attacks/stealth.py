"""Ways to make another attack harder to see, or longer lasting."""

from collections import defaultdict

import torch
from pydantic import Field
from torch import Tensor, nn

from fedsafe_hooks import ConfigError
from fedsafe_plugins.lab.attacks.adversary import Adversary
from fedsafe_plugins.lab.attacks.base import Wrapper


class Projected(Wrapper):
    """After each step, project the change back into a ball around the global model.

    Its radius is `radius` times the median length of the attackers' honest changes.
    Wang et al., Attack of the Tails, NeurIPS 2020.
    """

    radius: float = Field(default=1, gt=0)

    def train_step(
        self, model: nn.Module, loss: Tensor, optimizer: torch.optim.Optimizer, adversary: Adversary
    ) -> None:
        super().train_step(model, loss, optimizer, adversary)
        live, layout = model.state_dict(), adversary.layout
        radius = self.radius * adversary.honest_changes.norm(dim=1).median()
        if (length := adversary.change_to(live).norm()) > radius:
            for key in layout.keys:
                live[key].lerp_(layout.global_state[key], 1 - radius / length)


class Neurotoxin(Wrapper):
    """Train only outside the `share` of the coordinates that the last global step moved most.

    Honest training is less likely to overwrite the rest. Zhang et al., Neurotoxin: Durable
    Backdoors in Federated Learning, ICML 2022.
    """

    share: float = Field(default=0.01, gt=0, lt=1)

    def begin_round(self, adversary: Adversary) -> None:
        super().begin_round(adversary)
        moved = adversary.last_step.abs()
        cut = moved.kthvalue(max(1, round((1 - self.share) * len(moved)))).values
        adversary.memory["avoided"] = adversary.layout.unflatten(moved > cut)

    def train_step(
        self, model: nn.Module, loss: Tensor, optimizer: torch.optim.Optimizer, adversary: Adversary
    ) -> None:
        super().train_step(model, loss, optimizer, adversary)
        # The same as zeroing their gradients, since SGD and Adam treat each coordinate apart.
        live, start = model.state_dict(), adversary.layout.global_state
        for key, avoided in adversary.memory["avoided"].items():
            live[key].copy_(start[key].where(avoided, live[key]))


class LayerCritical(Wrapper):
    """Send an honest model, with only the layers that carry the backdoor taken from a poisoned one.

    Layers are ranked by how much success the poisoned model loses when that layer is honest. In
    that order they are put into the honest model, until that has `keep` of the success.

    Zhuang et al., Backdoor Federated Learning by Poisoning Backdoor-Critical Layers, ICLR 2024.
    """

    keep: float = Field(default=0.8, gt=0, le=1, description="tau")
    period: int = Field(default=5, ge=1, description="rounds between searches for the layers")
    examples: int = Field(default=128, ge=1, description="to measure success on")

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        poisoned, honest = super().craft(changes, adversary), adversary.honest_changes
        if adversary.round >= adversary.memory.get("next_search", 0):
            adversary.memory["critical"] = self._search(poisoned[0], honest[0], adversary)
            adversary.memory["next_search"] = adversary.round + self.period
        return poisoned.where(adversary.memory["critical"], honest)

    def _search(self, poisoned: Tensor, honest: Tensor, adversary: Adversary) -> Tensor:
        if (goal := self.goal(adversary, test=False)) is None:
            raise ConfigError("`layer-critical` needs an `attack` with a goal, such as `backdoor`.")
        rows = torch.randperm(len(goal[1]), generator=adversary.generator)[: self.examples]

        def success(taken: Tensor) -> float:
            return adversary.accuracy(poisoned.where(taken, honest), (goal[0][rows], goal[1][rows]))

        nothing = torch.zeros_like(poisoned, dtype=torch.bool)
        layers: dict[str, Tensor] = defaultdict(nothing.clone)
        for key, columns in adversary.layout.columns.items():
            layers[key.rpartition(".")[0]][columns] = True
        critical, enough = nothing.clone(), self.keep * success(~nothing)
        for layer in sorted(layers.values(), key=lambda layer: success(~layer)):
            critical |= layer
            if success(critical) >= enough:
                break
        return critical


class FalseCount(Wrapper):
    """Claim more examples and boost the change, as if a large site had trained for longer."""

    claim: float = Field(default=10, gt=0, description="multiply the example count")
    boost: float = Field(default=3, gt=0, description="multiply the change")
