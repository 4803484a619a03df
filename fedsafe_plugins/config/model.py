"""The guard's settings."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ImportString, model_validator

from fedsafe_hooks import Options, Plugin, Text, Texts


class ServerSetting(Options):
    """What the operator lends to defenses. Each is an import path, a factory or the object."""

    model: ImportString[Any] = None
    data: ImportString[Any] = None


class Overrides(Options):
    """The operator's say on single clients. In a file, it may be edited during a run."""

    block: Texts = ()
    trust: Texts = ()
    names: Annotated[dict[Text, Text], BeforeValidator(lambda names: names or {})] = Field(
        default_factory=dict
    )

    @model_validator(mode="after")
    def _agrees(self) -> "Overrides":
        if both := set(self.block) & set(self.trust):
            raise ValueError(f"{min(both)!r} is in both block and trust. Keep it in one.")
        return self


class Config(Overrides):
    """Validated settings, with the built plugins by name, in the order listed."""

    defenses: dict[str, Plugin]
    observers: dict[str, Plugin] = Field(default_factory=dict)
    drill: Plugin | None = None
    server: ServerSetting | None = None
    mode: Literal["enforce", "monitor"] = "enforce"
    output_dir: Path | None = None
    resume: bool = False
    start_from: Path | None = None
    seed: int = 0
    include: Texts = ()
    exclude: Texts = ()
    clients_send: Literal["weights", "differences", "gradients"] | None = None
    max_examples_ratio: float | None = Field(default=3.0, ge=1)
    max_clients: int = Field(default=10_000, ge=1)
    source: Path | None = None
    """The file that it came from. Not a setting."""

    @property
    def enforcing(self) -> bool:
        """False in monitor mode, which judges and logs, and changes nothing."""
        return self.mode == "enforce"

    @model_validator(mode="after")
    def _can_resume(self) -> "Config":
        if self.resume and not self.output_dir:
            raise ValueError("resume needs output_dir, the folder of the run to go on with.")
        return self
