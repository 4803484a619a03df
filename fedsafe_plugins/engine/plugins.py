"""A listed plugin as the guard holds it, and what it needs of its toolkit and of a round."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fedsafe_hooks import ConfigError, Evidence, Host, Plugin, Round, Server, SkipRound, Values
from fedsafe_plugins.config.model import Config, ServerSetting
from fedsafe_plugins.engine.well_formed import evidence_problem
from fedsafe_plugins.loading.hooks import JUDGING_HOOKS, call_hook, errors_named_after, read_hooks
from fedsafe_plugins.models.borrowing import on_device


class TooFewClients(SkipRound):
    """The round sampled too few clients for a listed defense."""


class BoundPlugin:
    """One listed plugin under its name.

    pluggy validates the hooks, but the guard calls them: pluggy's own call runs the last plugin
    first, doesn't chain results, and doesn't say who returned or raised what.
    """

    def __init__(self, name: str, plugin: Plugin, observes: bool = False) -> None:
        self.name, self.observes = name, observes
        self.needs = plugin.needs
        self.hooks = read_hooks(name, plugin)
        self.judges = bool(JUDGING_HOOKS & self.hooks.keys())

    def view(self, round: Round) -> Round:
        """The round as this plugin sees it: with its own seed, and its own line to clients."""

        def ask_clients(questions: Mapping[str, Values]) -> dict[str, Evidence]:
            if not self.needs.exchange:
                raise ConfigError("to call ask_clients, declare Needs(exchange=True).")
            answers = round.ask_clients({id_: {self.name: q} for id_, q in questions.items()})
            return {
                id_: answers[id_]
                for id_ in questions
                if id_ in answers and not evidence_problem(answers[id_])
            }

        digest = hashlib.sha256(f"{round.seed}/{round.number}/{self.name}".encode()).digest()
        return replace(round, seed=int.from_bytes(digest[:7], "big"), ask_clients=ask_clients)

    def unmet_needs(self, host: Host, config: Config) -> Iterator[str]:
        """What keeps this plugin from working in a toolkit."""
        name, needs, lent = self.name, self.needs, config.server or ServerSetting()
        if config.enforcing and host.central_dp and self.judges:
            yield (
                f"{name} would weaken differential privacy: the noise is calibrated to a fixed "
                "number of equally weighted clients. Use 'defenses: []' or 'mode: monitor'."
            )
        elif config.enforcing and host.own_rule and "aggregate" in self.hooks:
            yield (
                f"{name} is an aggregation rule, and {host.name} runs its own. "
                "Use a plain averaging algorithm, or list only defenses that score or clip."
            )
        if config.enforcing and (host.clients_per_round or needs.clients) < needs.clients:
            yield (
                f"{name} needs {needs.clients} replies a round, and {host.name} has "
                f"{host.clients_per_round}. Sample more clients, or list another defense."
            )
        if host.deployed and "tamper" in self.hooks:
            yield f"A drill is for simulations, and {host.name} may have real clients. Remove it."
        for needed, offered, what in (
            (needs.evidence, host.carries_evidence, "evidence from clients"),
            (needs.exchange, host.ask_clients, "a second exchange with clients"),
        ):
            if needed and not offered:
                yield f"{name} needs {what}, which {host.name} lacks. List another defense."
        if needs.server_model and lent.model is None and host.model is None:
            yield f"{name} needs a model on the server. Set server: {{model: my_app.task:Net}}."
        if needs.server_data and lent.data is None:
            yield f"{name} needs clean examples. Set server: {{data: my_app.task:clean_batches}}."

    def can_judge(self, usable: int, sampled: int, blamed: int) -> bool:
        """Whether to call its hooks. Only a round that sampled too few is a fault of the setup."""
        needed = self.needs.clients
        if sampled < needed:
            raise TooFewClients(
                f"{self.name} needs {needed} usable replies, and the round has only {sampled}"
            )
        if usable >= needed or usable < (self.needs.fewest or needed):
            return usable >= needed
        # A blamed client uses up one of the attackers that a rule allows for. A lost one doesn't,
        # and without it the rule needs a majority among those that are left.
        return usable + blamed >= needed or usable >= 3

    def call(self, hook: str, **arguments: object) -> Any:
        """Call a hook with the arguments that it names. None if the plugin doesn't have it."""
        if hook not in self.hooks:
            return None
        round = arguments.get("round")
        lent = round.server if isinstance(round, Round) and self.needs.server_model else Server()
        with errors_named_after(self.name, hook), on_device(lent.model, lent.device):
            return call_hook(self.hooks[hook], **arguments)
