"""One round, from replies to outcome."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from fedsafe_hooks import (
    FLAG_BELOW,
    Aggregate,
    Changes,
    ClientUpdate,
    ConfigError,
    Evidence,
    Host,
    Layout,
    NoUpdate,
    Outcome,
    PluginError,
    Round,
    Score,
    SkipRound,
)
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.engine import screening
from fedsafe_plugins.engine.identities import NamedReplies
from fedsafe_plugins.engine.survivors import Survivors
from fedsafe_plugins.engine.verdicts import Tally
from fedsafe_plugins.loading.binding import JUDGING_HOOKS, BoundPlugin


class TooFewClients(SkipRound):
    """The round is too small for a listed defense."""


class Judgement:
    """Runs the steps of one round: screen, score, gate, transform, aggregate."""

    def __init__(
        self, config: Config, host: Host, plugins: Mapping[BoundPlugin, Round], has_applied: bool
    ) -> None:
        self._config = config
        self._host = host
        self._plugins = plugins
        self._has_applied = has_applied
        self._judges = [plugin for plugin in plugins if JUDGING_HOOKS & plugin.hooks.keys()]
        self.stuck = False
        """The round was skipped for a cause that lies in the set-up, and will likely recur."""

    def run(self, number: int, layout: Layout, roll: NamedReplies) -> Outcome:
        """Judge the replies."""
        started = time.perf_counter()
        received, dropped = self._screen(layout, roll.replies)
        changes, drilled = received, {}
        for drill in self._having("tamper") if received else ():
            attacks = drill.call("tamper", round=self._plugins[drill], changes=received)
            drilled = {update.client_id: update for update in attacks}
            replies = [drilled.get(update.client_id, update) for update in received.updates]
            changes, dropped = self._screen(layout, [*replies, *dropped])
        tally = Tally(changes.ids, dropped, roll.trusted)
        if blocked := roll.blocked.intersection(changes.ids):
            tally.add("operator", dict.fromkeys(blocked, Score(0, "blocked")))
            changes = changes.select([i for i, id_ in enumerate(changes.ids) if id_ not in blocked])
        skip_reason = None
        try:
            if not changes:
                raise self._nobody_left(dropped, bool(blocked))
            self._check_needs(changes)
            survivors = self._aggregate(self._transform(self._score(changes, tally), tally), tally)
        except SkipRound as skip:
            skip_reason = str(skip)
            self.stuck = isinstance(skip, TooFewClients)
            survivors = Survivors(changes.select([]), [])
        enforced = self._config.mode == "enforce"
        if not enforced:
            survivors = Survivors(received, _claimed(received))
        return Outcome(
            number=number,
            verdicts=tally.verdicts(roll.connections, drilled),
            shares=dict(zip(survivors.changes.ids, survivors.shares().tolist(), strict=True)),
            skip_reason=skip_reason,
            enforced=enforced,
            seconds=time.perf_counter() - started,
            _state=survivors.state,
            _survivors=survivors.updates,
        )

    def _screen(
        self, layout: Layout, replies: Sequence[ClientUpdate | NoUpdate]
    ) -> tuple[Changes, list[NoUpdate]]:
        global_state, judges = layout.global_state, self._judges
        passed, dropped = screening.screen_form(layout, replies, self._check_evidence)
        changes = Changes(layout, passed)
        if not passed:
            if not self._has_applied and screening.looks_masked(global_state, replies):
                raise ConfigError(
                    "Every reply holds integers in place of the model's floats, as under secure "
                    "aggregation, where single updates are hidden. Send plain updates to be judged."
                )
            return changes, dropped
        if any(plugin.needs.gram for plugin in judges):
            _ = changes.gram
        elif passes := [plugin.needs.first_pass for plugin in judges if plugin.needs.first_pass]:
            changes.once(passes[0])
        elif len(judges) == 1 and judges[0].needs.per_coordinate:
            changes.precompute(judges[0].needs.per_coordinate)
        elif not judges:
            # Nobody will ask for norms, and a bad value also shows in the mean, which is kept:
            # a clean round reads each update once.
            counts = screening.capped_counts(_claimed(changes), self._config.max_examples_ratio)
            shares = Survivors(changes, counts).shares()
            if changes.weighted_sum(shares).norm() <= screening.MAX_NORM * shares.min() / 2:
                return changes, dropped
        changes, unusable = screening.screen_values(changes)
        if unusable and (key := screening.first_non_finite(global_state)) is not None:
            problem = f"{key!r} in the global state holds NaN or infinity"
            # A monitored toolkit may have averaged a NaN in, and must go on as it would have.
            if self._config.mode == "enforce":
                raise ConfigError(
                    f"{problem}. Start from a finite model, and don't share constant masks."
                )
            unusable = [NoUpdate(reply.client_id, "lost", problem) for reply in unusable]
        return changes, dropped + unusable

    def _check_evidence(self, evidence: Evidence) -> str | None:
        for plugin, round in self._plugins.items():
            if problem := plugin.call("check_evidence", round=round, evidence=evidence):
                return str(problem)
        return None

    def _check_needs(self, changes: Changes) -> None:
        for plugin in self._plugins:
            _require_clients(plugin, changes)
            for name in plugin.needs.evidence:
                if any(name in update.evidence for update in changes.updates):
                    continue
                problem = f"{plugin.name} needs the evidence {name!r}, and no client sent it"
                # Once evidence has come, its absence is some clients' doing, not the set-up's.
                if self._has_applied or self._config.mode == "monitor":
                    raise SkipRound(problem)
                raise ConfigError(f"{problem}. Attach it on the clients, or list another defense.")

    def _score(self, changes: Changes, tally: Tally) -> Survivors:
        counts = screening.capped_counts(_claimed(changes), self._config.max_examples_ratio)
        for update, count in zip(changes.updates, counts, strict=True):
            if count < update.num_examples:
                claim = f"its {update.num_examples:g} examples count as {count:g}"
                tally.note(update.client_id, f"{claim} (max_examples_ratio)")
        if any(plugin.needs.equal_counts for plugin in self._plugins):
            counts = [1.0] * len(counts)
        skips = []
        for plugin in self._having("score_clients"):
            try:
                scores = self._call(plugin, "score_clients", tally, changes=changes)
            except SkipRound as skip:
                # The other defenses still judge, so that their history has no gap.
                skips.append(skip)
                continue
            if scores is not None:
                tally.add(plugin.name, scores)
        if skips:
            raise skips[0]
        weighs = not self._host.own_rule and all(
            "weights" in rule.hooks["aggregate"].argnames for rule in self._having("aggregate")
        )
        trust = [tally.weight(id_) for id_ in changes.ids]
        kept = [
            i
            for i, weight in enumerate(trust)
            if counts[i] * weight > 0 and (weighs or weight >= FLAG_BELOW)
        ]
        if not kept or max(trust) < FLAG_BELOW:
            raise SkipRound("every client was flagged")
        weights = [counts[i] * trust[i] for i in kept]
        return Survivors(changes.select(kept), weights, defended=bool(self._judges))

    def _transform(self, survivors: Survivors, tally: Tally) -> Survivors:
        for plugin in self._having("pre_aggregate"):
            changes = self._call(plugin, "pre_aggregate", tally, changes=survivors.changes)
            if not (
                isinstance(changes, Changes)
                and changes.ids == survivors.changes.ids
                and changes.layout is survivors.changes.layout
            ):
                raise PluginError(
                    f"{plugin.name}: pre_aggregate must return its changes, scaled or mixed."
                )
            if changes is not survivors.changes:
                survivors = replace(survivors, changes=changes, transformed=True)
        return survivors

    def _aggregate(self, survivors: Survivors, tally: Tally) -> Survivors:
        layout = survivors.changes.layout
        for rule in self._having("aggregate"):
            change = self._call(
                rule, "aggregate", tally, changes=survivors.changes, weights=survivors.shares()
            )
            if isinstance(change, Aggregate):
                tally.add(rule.name, change.scores)
                change = change.change
                kept = [i for i, id_ in enumerate(survivors.changes.ids) if tally.weight(id_) > 0]
                if not kept:
                    raise SkipRound("every client was flagged")
                counts = [survivors.counts[i] for i in kept]
                survivors = replace(
                    survivors, changes=survivors.changes.select(kept), counts=counts
                )
            if not (
                isinstance(change, Tensor)
                and change.shape == (layout.size,)
                and change.sum().isfinite()
            ):
                raise PluginError(
                    f"{rule.name}: aggregate must return a vector of {layout.size} values, "
                    "with no NaN or infinity."
                )
            survivors = replace(survivors, change=change.detach())
        return survivors

    def _nobody_left(self, dropped: Sequence[NoUpdate], any_blocked: bool) -> SkipRound:
        if any_blocked:
            return SkipRound("every usable reply is from a blocked client")
        if not dropped:
            return SkipRound("no replies came")
        # If no reply has ever fitted, the clients and the server don't agree on the model.
        misfit = not self._has_applied and all(reply.status == "rejected" for reply in dropped)
        return (TooFewClients if misfit else SkipRound)(
            f"no reply was usable (client {dropped[0].client_id!r}: {dropped[0].reason})"
        )

    def _having(self, hook: str) -> list[BoundPlugin]:
        return [plugin for plugin in self._plugins if hook in plugin.hooks]

    def _call(
        self, plugin: BoundPlugin, hook: str, tally: Tally, changes: Changes, **more: object
    ) -> object:
        # A scorer's need is of the whole round, not of what its own scores leave.
        if "score_clients" not in plugin.hooks:
            _require_clients(plugin, changes)
        try:
            return plugin.call(hook, round=self._plugins[plugin], changes=changes, **more)
        except SkipRound as skip:
            tally.add(plugin.name, skip.scores)
            raise SkipRound(f"{plugin.name}: {skip}") from None


def _claimed(changes: Changes) -> list[float]:
    return [update.num_examples for update in changes.updates]


def _require_clients(plugin: BoundPlugin, changes: Changes) -> None:
    if len(changes) < plugin.needs.clients:
        raise TooFewClients(
            f"{plugin.name} needs {plugin.needs.clients} usable replies, and has {len(changes)}"
        )
