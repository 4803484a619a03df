"""From the survivors to one change: the `pre_aggregate` hooks, and then the rule."""

from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from fedsafe_hooks import Aggregate, Round, Score, Scores, SkipRound
from fedsafe_plugins.engine.averaging import WeightedChanges
from fedsafe_plugins.engine.drafts import MemoryDraft
from fedsafe_plugins.engine.limit import pull_factors
from fedsafe_plugins.engine.plugins import BoundPlugin
from fedsafe_plugins.engine.results import checked_change, checked_transform
from fedsafe_plugins.engine.verdicts import VerdictBuilder
from fedsafe_plugins.kernels import median

# The limit's memory is kept with the plugins', under a name that none of them can have.
LIMIT = "(limit)"


class Aggregation:
    """One attempt. If a model is rejected there is another, so each keeps its effects apart."""

    result: WeightedChanges
    notes: list[str]

    def __init__(
        self,
        plugins: Mapping[BoundPlugin, Round],
        memories: dict[str, MemoryDraft],
        verdicts: VerdictBuilder,
        may_be_repeated: bool,
        own_rule: bool,
    ) -> None:
        hooks = {"pre_aggregate", "aggregate"}
        self._plugins = {plugin: x for plugin, x in plugins.items() if hooks & plugin.hooks.keys()}
        self._lasting = memories
        names = [LIMIT, *(plugin.name for plugin in self._plugins)] if may_be_repeated else []
        self._drafts = {name: memories[name].draft() for name in names}
        self._own_rule = own_rule
        self.memories = ChainMap(self._drafts, memories)
        self._verdicts = verdicts
        self._scores: list[tuple[str, Scores]] = []

    def run(
        self, survivors: WeightedChanges, left_out: Collection[BoundPlugin], limit: bool
    ) -> None:
        """Set `result`. `left_out` are the plugins for which too few clients are left.

        The round is still applied, with the limit and, where a rule is allowed, the median in their
        place. Otherwise one client could stall a run, or switch a defense off, by dropping out.
        """
        plugins = [plugin for plugin in self._plugins if plugin not in left_out]
        rules = [plugin for plugin in plugins if "aggregate" in plugin.hooks]
        takes_median = left_out and not (rules or self._own_rule) and len(survivors.changes) > 2
        if limit or left_out:
            survivors = self._limit(survivors, weighs=all(map(weighs, rules)) and not takes_median)
        for plugin in (plugin for plugin in plugins if "pre_aggregate" in plugin.hooks):
            answer = self._call(plugin, "pre_aggregate", survivors)
            if checked_transform(plugin.name, answer, survivors.changes) is not survivors.changes:
                survivors = replace(survivors, changes=answer, transformed=True)
        for rule in rules:
            survivors = self._apply_rule(rule, survivors)
        if takes_median:
            survivors = replace(survivors, change=survivors.changes.per_coordinate(median))
        self.result = survivors
        self.notes = [
            f"{plugin.name} needs {plugin.needs.clients} usable replies, so the round was limited "
            f"and took the {'median' if takes_median else 'usual rule'} without it"
            for plugin in left_out
        ]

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

    def _limit(self, survivors: WeightedChanges, weighs: bool) -> WeightedChanges:
        changes = survivors.changes
        shares = survivors.shares if weighs else torch.full_like(survivors.shares, 1 / len(changes))
        factors = pull_factors(changes, shares, self.memories[LIMIT].run)
        limited = {
            id_: Score(1, _why_limited(factor), watched=True)
            for id_, factor in zip(changes.ids, factors.tolist(), strict=True)
            if factor < 1
        }
        if not limited:
            return survivors
        self._scores.append(("limit", limited))
        return replace(survivors, changes=changes.scaled(factors), transformed=True)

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


def _why_limited(factor: float) -> str:
    part = f"{int(100 * factor)}%" if factor >= 0.01 else "less than 1%"
    return (
        "its update would move the model much more than a typical one, "
        f"so it is scaled down to {part} of its size"
    )


def weighs(rule: BoundPlugin) -> bool:
    """Whether a rule takes the clients' weights into account."""
    return "weights" in rule.hooks["aggregate"].argnames
