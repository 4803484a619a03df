"""From the survivors to one change: the `pre_aggregate` hooks, and then the rule."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedsafe_hooks import Aggregate, Changes, Round, Scores, SkipRound
from fedsafe_plugins.engine.averaging import WeightedChanges
from fedsafe_plugins.engine.drafts import MemoryDraft
from fedsafe_plugins.engine.plugins import BoundPlugin
from fedsafe_plugins.engine.results import checked_change, checked_transform
from fedsafe_plugins.engine.verdicts import VerdictBuilder


class TooFewClients(SkipRound):
    """The round is too small for a listed defense."""


class Aggregation:
    """One attempt. If a model is rejected there is another, so each keeps its effects apart."""

    result: WeightedChanges

    def __init__(
        self,
        plugins: Mapping[BoundPlugin, Round],
        memories: dict[str, MemoryDraft],
        verdicts: VerdictBuilder,
        may_be_repeated: bool,
    ) -> None:
        hooks = {"pre_aggregate", "aggregate"}
        self._plugins = {plugin: x for plugin, x in plugins.items() if hooks & plugin.hooks.keys()}
        self._lasting = memories
        self._drafts = {p.name: memories[p.name].draft() for p in self._plugins if may_be_repeated}
        self.memories = ChainMap(self._drafts, memories)
        self._verdicts = verdicts
        self._scores: list[tuple[str, Scores]] = []

    def run(self, survivors: WeightedChanges) -> None:
        """Set `result`."""
        for plugin in self._plugins:
            if "pre_aggregate" in plugin.hooks:
                answer = self._call(plugin, "pre_aggregate", survivors)
                if (
                    checked_transform(plugin.name, answer, survivors.changes)
                    is not survivors.changes
                ):
                    survivors = replace(survivors, changes=answer, transformed=True)
        for plugin in self._plugins:
            if "aggregate" in plugin.hooks:
                survivors = self._apply_rule(plugin, survivors)
        self.result = survivors

    def verdicts(self, before: VerdictBuilder) -> VerdictBuilder:
        """The verdicts with the rule's own scores added."""
        verdicts = before.copy() if self._scores else before
        for name, scores in self._scores:
            verdicts.add(name, scores)
        return verdicts

    def keep_memories(self) -> None:
        """Make this the attempt that the plugins remember."""
        for name, draft in self._drafts.items():
            self._lasting[name].adopt(draft)

    def _apply_rule(self, rule: BoundPlugin, survivors: WeightedChanges) -> WeightedChanges:
        change = self._call(rule, "aggregate", survivors)
        if isinstance(change, Aggregate):
            self._scores.append((rule.name, change.scores))
            change, weight = change.change, self.verdicts(self._verdicts).weight
            kept = [i for i, id_ in enumerate(survivors.changes.ids) if weight(id_) > 0]
            if not kept:
                raise SkipRound("every client was flagged")
            survivors = survivors.select(kept)
        return replace(
            survivors, change=checked_change(rule.name, change, survivors.changes.layout)
        )

    def _call(self, plugin: BoundPlugin, hook: str, survivors: WeightedChanges) -> Any:
        # A scorer's need is of the whole round, not of what its own scores leave.
        if "score_clients" not in plugin.hooks:
            require_clients(plugin, survivors.changes)
        try:
            return plugin.call(
                hook,
                round=self._plugins[plugin],
                changes=survivors.changes,
                weights=survivors.shares,
                memory=self.memories[plugin.name],
            )
        except SkipRound as skip:
            self._scores.append((plugin.name, skip.scores))
            raise SkipRound(f"{plugin.name}: {skip}") from None


def require_clients(plugin: BoundPlugin, changes: Changes) -> None:
    """Skip a round that is too small for a plugin."""
    if len(changes) < plugin.needs.clients:
        raise TooFewClients(
            f"{plugin.name} needs {plugin.needs.clients} usable replies, and has {len(changes)}"
        )
