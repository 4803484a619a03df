"""What an attack can do."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field, SerializeAsAny
from torch import Tensor, nn

from fedsafe_hooks import ConfigError, Options
from fedsafe_plugins.lab.attacks.adversary import Adversary
from fedsafe_plugins.lab.importing import import_class
from fedsafe_plugins.lab.tasks import Examples, Task
from fedsafe_plugins.lab.training import descend
from fedsafe_plugins.loading.entry_points import load_class


class Attack(Options):
    """Override any of `begin_round`, `poison`, `train_step` and `craft`, which run in that order.

    The options here are ways to slip past a defense, and go with any attack.
    """

    start: int = Field(default=1, ge=1, description="behave until this round")
    stop: int | None = Field(default=None, ge=1, description="behave again after this round")
    boost: float = Field(default=1, gt=0, description="multiply the change")
    noise: float = Field(
        default=0, ge=0, description="add noise, this many times the change's norm"
    )
    below_head: bool = Field(default=False, description="send an honest last layer")
    honest_evidence: bool = Field(default=False, description="compute evidence on clean data")
    claim: float = Field(default=1, gt=0, description="multiply the example count")

    def __hash__(self) -> int:
        return hash(type(self))  # An option may be a list.

    def model_post_init(self, _: object) -> None:
        if self.stop and self.stop < self.start:
            raise ConfigError("`stop` is the attack's last round. Make it at least `start`.")

    def prepare(self, task: Task) -> None:
        """Before any run: raise `ConfigError` if the task doesn't fit, and fill slow caches."""

    def begin_round(self, adversary: Adversary) -> None:
        """See the new global model, in each round of the attack, sampled or not."""

    def poison(self, examples: Examples, client: int, adversary: Adversary) -> Examples:
        """The data that an attacker trains on."""
        return examples

    def train_step(
        self, model: nn.Module, loss: Tensor, optimizer: torch.optim.Optimizer, adversary: Adversary
    ) -> None:
        """One step of an attacker's training: add to the loss, edit gradients or move weights."""
        descend(model, loss, optimizer)

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        """What the round's attackers send, from their trained changes [attackers, values]."""
        return changes

    def goal(self, adversary: Adversary, test: bool) -> Examples | None:
        """Test or training inputs, with the labels that the adversary wants for them."""
        return None

    def send(self, changes: Tensor, adversary: Adversary) -> Tensor:
        """What `craft` gives, with this attack's boost and noise."""
        crafted = self.craft(changes, adversary)
        if not isinstance(crafted, Tensor) or crafted.shape != changes.shape:
            raise ConfigError(
                f"{type(self).__name__}.craft must return one row for each attacker, as a tensor "
                f"of shape {tuple(changes.shape)}. To send one vector, use .expand_as(changes)."
            )
        crafted = crafted * self.boost
        if not self.noise:
            return crafted
        size, generator = crafted.shape[1], adversary.generator
        noise = torch.stack([torch.randn(size, generator=generator) for _ in crafted]).to(crafted)
        return crafted + self.noise * crafted.norm(dim=1, keepdim=True) * (noise / size**0.5)

    def is_on(self, round: int) -> bool:
        """Whether the attackers attack in this round."""
        return self.start <= round <= (self.stop or round)

    def overrides(self, method: str) -> bool:
        """Whether the attack does anything in one of the methods above."""
        return getattr(type(self), method) is not getattr(Attack, method)


def build_attack(entry: Attack | str | Mapping[str, Any]) -> Attack:
    """An attack from its installed name or its import path, or from a mapping with options."""
    if isinstance(entry, Attack):
        return entry
    options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    name = str(options.pop("name", "")).strip()
    if ":" in name:
        return import_class(name, Attack)(**options)
    return load_class("fedsafe.attacks", name.lower().replace("_", "-"), Attack)(**options)


AttackOption = Annotated[SerializeAsAny[Attack], BeforeValidator(build_attack)]
"""An option that holds an attack."""


class Wrapper(Attack):
    """An attack that adds something to another one, and otherwise leaves everything to it."""

    attack: AttackOption = Field(default="backdoor", validate_default=True)

    def model_post_init(self, _: object) -> None:
        super().model_post_init(_)
        for name in Attack.model_fields.keys() - {"boost", "noise"}:
            if getattr(self.attack, name) != Attack.model_fields[name].default:
                raise ConfigError(f"`{name}` has no effect inside `attack`. Set it outside.")

    def prepare(self, task: Task) -> None:
        self.attack.prepare(task)

    def begin_round(self, adversary: Adversary) -> None:
        self.attack.begin_round(adversary)

    def poison(self, examples: Examples, client: int, adversary: Adversary) -> Examples:
        return self.attack.poison(examples, client, adversary)

    def train_step(
        self, model: nn.Module, loss: Tensor, optimizer: torch.optim.Optimizer, adversary: Adversary
    ) -> None:
        self.attack.train_step(model, loss, optimizer, adversary)

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        return self.attack.send(changes, adversary)

    def goal(self, adversary: Adversary, test: bool) -> Examples | None:
        return self.attack.goal(adversary, test)

    def overrides(self, method: str) -> bool:
        own = getattr(type(self), method) is not getattr(Wrapper, method)
        return own or self.attack.overrides(method)
