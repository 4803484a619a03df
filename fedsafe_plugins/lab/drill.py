"""The config's `drill`: one of the lab's attacks, staged in the operator's own simulation."""

from dataclasses import replace

import torch
from pydantic import Field

from fedsafe_hooks import Changes, ClientUpdate, ConfigError, Memory, Plugin, Round, Texts, hookimpl
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.lab.attacks import Adversary
from fedsafe_plugins.lab.attacks.adaptive import Adaptive
from fedsafe_plugins.lab.attacks.base import AttackOption
from fedsafe_plugins.storage.codec import copy_values


class Drill(Plugin):
    """Replace some clients' updates with an attack crafted from them."""

    attack: AttackOption
    clients: Texts = Field(default=(), description="ids, names or partitions; by default, drawn")
    count: int = Field(default=1, ge=1, description="how many to draw from the first to reply")

    def model_post_init(self, _: object) -> None:
        attack = self.attack
        trains = any(map(attack.overrides, ("poison", "train_step")))
        if trains or attack.below_head or isinstance(attack, Adaptive):
            raise ConfigError(
                "A drill changes updates on the server, and this attack needs the clients' data. "
                "Use one such as sign-flip, ipma, min-max or alie, or run it in `fedsafe bench`."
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
        state = {key: round.global_state[key] for key in changes.layout.keys}
        previous, memory.run["previous"] = memory.run.get("previous"), copy_values(state)
        if not self.attack.is_on(round.number):
            return []
        kept = memory.run.setdefault("attack", {})
        adversary = Adversary(round.number, state, previous, len(changes), kept, round.generator)
        self.attack.begin_round(adversary)
        if not rows:
            return []
        trained = torch.stack([adversary.change_to(changes.updates[i].state) for i in rows])
        crafted = self.attack.send(trained.clone(), adversary)
        return [
            replace(
                update,
                state={**update.state, **adversary.layout.apply(new, update.state)},
                num_examples=update.num_examples * self.attack.claim,
            )
            for update, old, new in zip(changes.select(rows).updates, trained, crafted, strict=True)
            # Some attacks need an accomplice, and change nothing without one.
            if not torch.equal(old, new) or self.attack.claim != 1
        ]
