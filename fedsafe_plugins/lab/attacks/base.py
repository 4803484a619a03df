"""What an attack can do."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import Options, State
from fedsafe_plugins.lab.tasks import Examples, Task
from fedsafe_plugins.loading.entry_points import load_class
from fedsafe_plugins.models.state import running_statistics


class Attack(Options):
    """Override `poison` to corrupt data, `craft` to corrupt updates, or both.

    The adversary knows its own clients and the global model, nothing else. The options here are
    ways to slip past a defense, and go with any attack.
    """

    start: int = Field(default=1, ge=1, description="behave until this round")
    boost: float = Field(default=1, gt=0, description="multiply the change")
    noise: float = Field(
        default=0, ge=0, description="add noise, this many times the change's norm"
    )
    below_head: bool = Field(default=False, description="send an honest last layer")
    honest_evidence: bool = Field(default=False, description="compute evidence on clean data")
    claim: float = Field(default=1, gt=0, description="multiply the example count")

    def prepare(self, task: Task) -> None:
        """Do slow work that is cached, such as encoding images, before any run starts."""

    def poison(
        self, examples: Examples, task: Task, client: int, generator: torch.Generator
    ) -> Examples:
        """The data that an attacker trains on."""
        return examples

    def craft(self, changes: Tensor, per_round: int) -> Tensor:
        """What the round's attackers send, from their trained changes [attackers, values]."""
        return changes

    def send(self, changes: Tensor, per_round: int, generator: torch.Generator) -> Tensor:
        """What `craft` gives, with this attack's boost and noise."""
        crafted = self.craft(changes, per_round) * self.boost
        size = crafted.shape[1]
        noise = torch.stack([torch.randn(size, generator=generator) for _ in crafted]).to(crafted)
        return crafted + self.noise * crafted.norm(dim=1, keepdim=True) * (noise / size**0.5)

    def goal(self, task: Task) -> Examples | None:
        """Test inputs with the labels that the adversary wants for them: ASR or BA."""
        return None


def build_attack(entry: str | Mapping[str, Any]) -> Attack:
    """An installed attack, from its name or from a mapping of `name` and options."""
    options = {"name": entry} if isinstance(entry, str) else dict(entry)
    name = str(options.pop("name", "")).strip().lower().replace("_", "-")
    return load_class("fedsafe.attacks", name, Attack)(**options)


def trained_statistics(state: State) -> dict[str, Tensor]:
    """What attackers leave as trained: a negative variance would give them away."""
    return {key: state[key] for key in running_statistics(state)}
