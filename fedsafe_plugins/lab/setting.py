"""The options of a simulated federation."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from fedsafe_hooks import ConfigError, Options
from fedsafe_plugins.lab.tasks import Data

Optimizer = Literal["sgd", "momentum", "adam"]
Shares = dict[int, Annotated[float, Field(ge=0, le=1)]]
"""A share for each of some classes."""


class Scanner(Options):
    """How a site's equipment alters its inputs."""

    rotate: float = Field(default=0, description="in degrees")
    gain: float = 1
    offset: float = 0
    noise: float = Field(default=0, ge=0, description="a standard deviation")


class Site(Options):
    """How one honest client differs from the rest."""

    size: float = Field(default=1, gt=0, description="its data, relative to the others'")
    holds: Shares = Field(default_factory=dict, description="its share of some classes")
    scanner: Scanner = Scanner()
    epochs: int | None = Field(default=None, ge=1)
    optimizer: Optimizer | None = None
    learning_rate: float | None = Field(default=None, gt=0)
    joins: int = Field(default=1, ge=1, description="the first round that it takes part in")
    late: int = Field(default=0, ge=0, description="it trains on a model this many rounds old")
    rounding: Literal["float16", "bfloat16", "int8"] | None = None
    upload_noise: float = Field(default=0, ge=0, description="relative to its change's norm")


class Setting(Data):
    """A task and its federation. The defaults are those of the FedRACE paper, but for `rounds`."""

    model: str = Field(default="hstat", description="a built-in name, or my.module:build")
    width: int = Field(default=256, ge=2)
    start_from: str | None = Field(default=None, description="a safetensors file of weights")
    pretrain: int = Field(default=0, ge=0, description="examples to train on before round 1")
    pretrain_epochs: int = Field(default=10, ge=1)
    lora: int | None = Field(default=None, ge=1, description="the rank of an adapter")
    server: int = Field(default=0, ge=0, description="examples that only the server holds")
    clients: int = Field(default=64, ge=2)
    attackers: int = Field(default=16, ge=0)
    per_round: int = Field(default=16, ge=1)
    alpha: float = Field(default=0.5, gt=0)
    thin: Shares = Field(default_factory=dict, description="the share of a class that is kept")
    sites: dict[int, Site] = Field(default_factory=dict)
    balanced: bool = Field(default=False, description="classes count equally, in training too")
    rounds: int = Field(default=25, ge=1)
    epochs: int = Field(default=3, ge=1)
    batch_size: int = Field(default=128, ge=2)
    optimizer: Optimizer = "sgd"
    learning_rate: float = Field(default=1e-3, gt=0)
    decay: float = Field(default=0.98, gt=0, le=1, description="of the rate, in each round")
    drop_at: int | None = Field(default=None, ge=1, description="then the rate falls to a tenth")

    def __hash__(self) -> int:
        return hash(self.source)

    @model_validator(mode="after")
    def _fits(self) -> "Setting":
        if self.per_round > self.clients or self.attackers >= self.clients:
            raise ConfigError("`clients` must be at least `per_round`, and more than `attackers`.")
        if unknown := [client for client in self.sites if not 0 <= client < self.clients]:
            raise ConfigError(
                f"`sites` names client {unknown[0]}. Clients are numbered 0 to {self.clients - 1}."
            )
        holds = [site.holds for site in self.sites.values()]
        for label in {label for shares in holds for label in shares}:
            if round(sum(shares.get(label, 0) for shares in holds), 9) > 1:
                raise ConfigError(f"The sites' shares of class {label} add up to more than 1.")
            if all(label in shares for shares in holds) and len(holds) == self.clients:
                raise ConfigError(
                    f"Leave class {label} out of one site's `holds`. It gets the rest."
                )
        if self.regression and (self.balanced or self.thin or any(holds)):
            raise ConfigError("A regression has no classes. Remove `balanced`, `thin` and `holds`.")
        if self.model in ("hstat", "logistic"):
            chosen = "optimizer" in self.model_fields_set or any(
                site.optimizer for site in self.sites.values()
            )
            if chosen or self.regression or self.lora:
                raise ConfigError(
                    f"`model: {self.model}` is a classifier with a training method of its own. "
                    "For `optimizer`, `regression` or `lora`, choose another model, such as mlp."
                )
        return self

    @property
    def source(self) -> Data:
        """The part that decides the examples."""
        return Data(**{name: getattr(self, name) for name in Data.model_fields})

    def check_attack(self, label: str, start: int) -> None:
        """Refuse an attack that would never happen."""
        if not self.attackers or start > self.rounds:
            raise ConfigError(
                f"{label!r} would never attack: it starts in round {start} of {self.rounds}, with "
                f"{self.attackers} attackers. Raise `attackers` or `rounds`, or lower `start`."
            )

    def site(self, client: int | None) -> Site:
        """How a client differs from the rest. None stands for the server."""
        return _ORDINARY if client is None else self.sites.get(client, _ORDINARY)


_ORDINARY = Site()
