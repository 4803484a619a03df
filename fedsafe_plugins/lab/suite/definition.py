"""A suite as its file describes it, and the cases that it spreads into."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import Field

from fedsafe_hooks import ConfigError, Options
from fedsafe_hooks.errors import unknown_name
from fedsafe_plugins.config.files import parse_file
from fedsafe_plugins.lab.attacks import Attack
from fedsafe_plugins.lab.attacks.base import AttackOption
from fedsafe_plugins.lab.display import NO_DEFENSE
from fedsafe_plugins.lab.setting import Setting

STANDARD = Path(__file__).with_name("standard.yaml")
HONEST: Final = "honest"
NO_ATTACK = "none"

Half = Literal["tuning", "reporting"]
Honest = Literal["honest"]
Kind = Literal["untargeted", "label", "backdoor"]


@dataclass(frozen=True)
class Case:
    """One federation under one attack, or under none. Every defense is tried on it."""

    half: Half
    family: str
    federation: str
    attack_label: str
    kind: Kind | Honest
    setting: Setting
    attack: Attack | None
    siblings: tuple[Attack, ...]
    """All attacks on this federation. One run without the attackers serves them all."""


class Family(Options):
    """A data set with a model. Each federation changes some of the task's options."""

    half: Half
    task: dict[str, Any]
    federations: dict[str, dict[str, Any] | None] = Field(min_length=1)


class Suite(Options):
    """`defenses` lists the settings that tuning tries. Runs use the first."""

    attacks: dict[Kind, dict[str, AttackOption]] = Field(default_factory=dict)
    defenses: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    families: dict[str, Family] = Field(min_length=1)

    def model_post_init(self, _: object) -> None:
        attacks = [NO_ATTACK, *(label for kind in self.attacks.values() for label in kind)]
        for labels in (attacks, [NO_DEFENSE, *self.defenses]):
            if twice := [label for label, count in Counter(labels).items() if count > 1]:
                raise ConfigError(f"The label {twice[0]!r} is taken. Choose another one.")

    def cases(self, half: str | None = None, families: Collection[str] = ()) -> list[Case]:
        """The cases of one half or of both, and of some families or of all."""
        if unknown := [name for name in families if name not in self.families]:
            raise ConfigError(unknown_name("family", unknown[0], self.families))
        chosen = {
            name: family
            for name, family in self.families.items()
            if half in (None, family.half) and (not families or name in families)
        }
        if left_out := [name for name in families if name not in chosen]:
            raise ConfigError(f"{left_out[0]} is not in the {half} half. Leave it out.")
        if not chosen:
            raise ConfigError(f"This suite has no family in the {half} half.")
        return [
            case
            for name, family in chosen.items()
            for federation in family.federations
            for case in self._cases(name, federation)
        ]

    def _cases(self, name: str, federation: str) -> list[Case]:
        family = self.families[name]
        options = family.task | (family.federations[federation] or {})
        known = {x: (kind, attack) for kind, of in self.attacks.items() for x, attack in of.items()}
        try:
            if not isinstance(labels := options.pop("attacks", []), list):
                raise ConfigError("Write `attacks` as a list, such as [sign flip, patch].")
            if unknown := [str(label) for label in labels if str(label) not in known]:
                raise ConfigError(unknown_name("attack", unknown[0], known))
            setting = Setting(**options)
            for label in map(str, labels):
                setting.check_attack(label, known[label][1].start)
        except ConfigError as error:
            raise ConfigError(f"{name}, {federation}: {error}") from error
        tried = {str(label): known[str(label)] for label in labels}
        siblings = tuple(attack for _, attack in tried.values())
        honest = Case(family.half, name, federation, NO_ATTACK, HONEST, setting, None, siblings)
        return [honest] + [
            replace(honest, attack_label=label, kind=kind, attack=attack)
            for label, (kind, attack) in tried.items()
        ]


def read_suite(path: Path = STANDARD) -> Suite:
    """Read a suite, and check all of it before anything runs."""
    try:
        if not isinstance(content := parse_file(path), dict):
            raise ConfigError("A suite is a mapping of attacks, defenses and families.")
        suite = Suite(**content)
        suite.cases()
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error
    return suite
