"""The config's `drill`: one of the lab's attacks, staged in the operator's own simulation."""

from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field

from fedsafe_hooks import Changes, ClientUpdate, ConfigError, Memory, Plugin, Round, Texts, hookimpl
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.lab.attacks import Attack, build_attack
from fedsafe_plugins.lab.attacks.base import trained_statistics


def _as_attack(entry: Any) -> object:
    return build_attack(entry) if isinstance(entry, str | dict) else entry


class Drill(Plugin):
    """Replace some clients' updates with an attack crafted from them."""

    attack: Annotated[Attack, BeforeValidator(_as_attack)]
    clients: Texts = Field(default=(), description="ids, names or partitions; by default, drawn")
    count: int = Field(default=1, ge=1, description="how many to draw from the first to reply")

    def model_post_init(self, _: object) -> None:
        attack = self.attack
        if type(attack).poison is not Attack.poison or attack.below_head:
            raise ConfigError(
                "A drill changes updates on the server, and this attack needs the clients' data. "
                "Use sign-flip, ipma, min-max, alie or overshoot, or run it in `fedsafe bench`."
            )

    @hookimpl
    def start_run(self) -> None:
        logger.warning(
            "fedsafe DRILL: this run attacks itself with %s. Don't use the model that it trains.",
            type(self.attack).__name__,
        )

    @hookimpl
    def tamper(self, round: Round, changes: Changes, memory: Memory) -> list[ClientUpdate]:
        chosen = list(map(round.client_named, self.clients)) or memory.run.setdefault("chosen", [])
        for i in torch.randperm(len(changes), generator=round.generator).tolist():
            if not self.clients and len(chosen) < self.count and changes.ids[i] not in chosen:
                chosen.append(changes.ids[i])
        rows = [i for i, id_ in enumerate(changes.ids) if id_ in chosen]
        if not rows or round.number < self.attack.start:
            return []
        trained = torch.stack([changes.row(i) for i in rows])
        crafted = self.attack.send(trained, len(changes), round.generator)
        return [
            replace(
                update,
                state=changes.layout.apply(new, update.state) | trained_statistics(update.state),
                num_examples=update.num_examples * self.attack.claim,
            )
            for update, old, new in zip(changes.select(rows).updates, trained, crafted, strict=True)
            # Some attacks need an accomplice, and change nothing without one.
            if not torch.equal(old, new) or self.attack.claim != 1
        ]
