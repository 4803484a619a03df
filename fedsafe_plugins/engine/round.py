"""One round, from replies to outcome."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fedsafe_hooks import (
    FLAG_BELOW,
    Changes,
    ClientUpdate,
    ConfigError,
    Evidence,
    Host,
    Layout,
    NoUpdate,
    Outcome,
    Round,
    Score,
    SkipRound,
    State,
)
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.engine import screening
from fedsafe_plugins.engine.aggregation import Aggregation, TooFewClients, require_clients
from fedsafe_plugins.engine.averaging import WeightedChanges
from fedsafe_plugins.engine.history import History
from fedsafe_plugins.engine.identities import NamedReplies
from fedsafe_plugins.engine.plugins import BoundPlugin
from fedsafe_plugins.engine.results import checked_review
from fedsafe_plugins.engine.verdicts import VerdictBuilder


class Judgement:
    """A round that is under way. Nothing of it lasts until `Guard.record` is called.

    `judge` screens, scores and aggregates. `review` shows a model to the `post_aggregate` hooks.
    """

    def __init__(
        self,
        config: Config,
        host: Host,
        plugins: Mapping[BoundPlugin, Round],
        history: History,
        layout: Layout,
        replies: NamedReplies,
    ) -> None:
        self.plugins, self.history, self.layout, self.replies = plugins, history, layout, replies
        self.number = history.progress.rounds + 1
        self.reviewers = self._having("post_aggregate")
        self.skip: SkipRound | None = None
        self.state: State | None = None
        """The model to broadcast, once `review` has seen one."""
        self.notes: list[str] = []
        self._config, self._host = config, host
        self._seconds = 0.0
        self._drilled: Collection[str] = ()
        self._aggregation: Aggregation | None = None

    def judge(self) -> None:
        """Run every step up to the toolkit's own."""
        with self._timed():
            self._received, dropped = self._screen(self.replies.replies)
            changes, dropped = self._stage_drill(self._received, dropped)
            self._verdicts = VerdictBuilder(changes.ids, dropped, self.replies.trusted)
            if blocked := self.replies.blocked.intersection(changes.ids):
                self._verdicts.add("operator", dict.fromkeys(blocked, Score(0, "blocked")))
                changes = changes.select([i for i, x in enumerate(changes.ids) if x not in blocked])
            if not changes:
                raise self._nobody_left(dropped, bool(blocked))
            self._check_needs(changes)
            self._scored = self._score(changes)
            self._aggregate()

    def review(self, state: State) -> bool:
        """Let the defenses accept, repair or reject a model.

        False if they blamed a client, and the round has been aggregated again without it.
        """
        self.state, notes = None, []
        with self._timed():
            for plugin in self.reviewers if self._aggregation else ():
                assert self._aggregation
                survivors = self._aggregation.result
                answer = self._call(
                    plugin,
                    "post_aggregate",
                    state=state,
                    changes=survivors.changes,
                    weights=survivors.shares,
                    aggregate_without=self._preview,
                )
                review = checked_review(plugin.name, answer, state)
                if self._verdicts.add_review(plugin.name, review.scores, survivors.changes.ids):
                    self._aggregate()
                    return False
                if review.state is not None:
                    notes.append(f"{plugin.name}: {review.reason or 'repaired the model'}")
                    state = review.state if self._config.enforcing else state
            self.state, self.notes = state, self.notes + notes
        return True

    def review_aggregate(self, final: bool) -> None:
        """Review the aggregate itself. Unless it is `final`, a repair waits for the server step."""
        notes = len(self.notes)
        while self.reviewers and self._aggregation:
            if self.review(self._aggregation.result.state):
                break
        if not (final and self._config.enforcing):
            self.state = None
        if not final:
            del self.notes[notes:]

    def review_once(self, state: State) -> None:
        """Review the result of a server step that can't be run again."""
        if not self.review(state) and self._config.enforcing:
            self.reject(SkipRound("a client was blamed after the server step"))

    def reject(self, skip: SkipRound) -> None:
        """Keep the global state as it was."""
        self.skip, self.state, self._aggregation = skip, None, None

    def outcome(self) -> Outcome:
        """The round as it stands, under the clients' names."""
        verdicts, survivors = self._verdicts, WeightedChanges(self._received.select([]), [])
        if self._aggregation:
            verdicts, survivors = self._aggregation.verdicts(verdicts), self._aggregation.result
        if not self._config.enforcing:
            survivors = WeightedChanges(self._received, screening.claimed_counts(self._received))
        state = self.state
        return Outcome(
            number=self.number,
            verdicts=verdicts.verdicts(self.replies.connections, self._drilled),
            shares=dict(zip(survivors.changes.ids, survivors.shares.tolist(), strict=True)),
            skip_reason=None if self.skip is None else str(self.skip),
            enforced=self._config.enforcing,
            seconds=self._seconds,
            notes=tuple(self.notes),
            _state=lambda: survivors.state if state is None else _as_dict(state),
            _survivors=survivors.updates,
        )

    def keep_memories(self) -> None:
        """Keep what the rules remember of the aggregation that was applied, and of no other."""
        if self._aggregation:
            self._aggregation.keep_memories()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        except SkipRound as skip:
            self.reject(skip)
        self._seconds += time.perf_counter() - started

    def _screen(self, replies: Sequence[ClientUpdate | NoUpdate]) -> tuple[Changes, list[NoUpdate]]:
        needs = [plugin.needs for plugin in self.plugins if plugin.judges]
        has_applied = self.history.progress.applied > 0
        return screening.screen(
            self.layout, replies, self._config, needs, self._check_evidence, has_applied
        )

    def _check_evidence(self, evidence: Evidence) -> str | None:
        for plugin in self._having("check_evidence"):
            if problem := self._call(plugin, "check_evidence", evidence=evidence):
                return str(problem)
        return None

    def _stage_drill(
        self, changes: Changes, dropped: list[NoUpdate]
    ) -> tuple[Changes, list[NoUpdate]]:
        for drill in self._having("tamper") if changes else ():
            attacks = {u.client_id: u for u in self._call(drill, "tamper", changes=changes)}
            self._drilled = attacks.keys()
            return self._screen([*(attacks.get(u.client_id, u) for u in changes.updates), *dropped])
        return changes, dropped

    def _check_needs(self, changes: Changes) -> None:
        for plugin in self.plugins:
            require_clients(plugin, changes)
            for name in plugin.needs.evidence:
                if any(name in update.evidence for update in changes.updates):
                    continue
                problem = f"{plugin.name} needs the evidence {name!r}, and no client sent it"
                # Once evidence has come, its absence is some clients' doing, not the setup's.
                if self.history.progress.applied or not self._config.enforcing:
                    raise SkipRound(problem)
                raise ConfigError(f"{problem}. Attach it on the clients, or list another defense.")

    def _score(self, changes: Changes) -> WeightedChanges:
        """Ask every scorer, and return the changes with the example counts that are believed."""
        claimed = screening.claimed_counts(changes)
        counts = screening.capped_counts(claimed, self._config.max_examples_ratio)
        for id_, claim, count in zip(changes.ids, claimed, counts, strict=True):
            if count < claim:
                capped = f"its {claim:g} examples count as {count:g} (max_examples_ratio)"
                self._verdicts.note(id_, capped)
        if any(plugin.needs.equal_counts for plugin in self.plugins):
            counts = [1.0] * len(counts)
        skips = []
        for plugin in self._having("score_clients"):
            try:
                if (scores := self._call(plugin, "score_clients", changes=changes)) is not None:
                    self._verdicts.add(plugin.name, scores)
            except SkipRound as skip:
                skips.append(skip)  # The others still judge, so that their history has no gap.
        if skips:
            raise skips[0]
        return WeightedChanges(changes, counts, any(plugin.judges for plugin in self.plugins))

    def _aggregate(self) -> None:
        self._aggregation = aggregation = self._new_aggregation(self.plugins)
        try:
            aggregation.run(self._weigh(without=()))
        except SkipRound:
            self._verdicts = aggregation.verdicts(self._verdicts)
            raise

    def _preview(self, without: Collection[str]) -> State | None:
        assert self._aggregation
        if not without:
            return self._aggregation.result.state
        # Each copy of a round has a generator of its own.
        aggregation = self._new_aggregation({p: replace(x) for p, x in self.plugins.items()})
        try:
            aggregation.run(self._weigh(without))
        except SkipRound:
            return None
        return aggregation.result.state

    def _new_aggregation(self, plugins: Mapping[BoundPlugin, Round]) -> Aggregation:
        return Aggregation(plugins, self.history.memories, self._verdicts, bool(self.reviewers))

    def _weigh(self, without: Collection[str]) -> WeightedChanges:
        """The survivors, each weighing its count times its trust."""
        scored, ids = self._scored, self._scored.changes.ids
        weighs = not self._host.own_rule and all(
            "weights" in rule.hooks["aggregate"].argnames for rule in self._having("aggregate")
        )
        trust = [0 if id_ in without else self._verdicts.weight(id_) for id_ in ids]
        counts = [count * weight for count, weight in zip(scored.counts, trust, strict=True)]
        kept = [i for i, x in enumerate(trust) if counts[i] > 0 and (weighs or x >= FLAG_BELOW)]
        if not kept or max(trust) < FLAG_BELOW:
            raise SkipRound("every client was flagged")
        return replace(scored, counts=counts).select(kept)

    def _nobody_left(self, dropped: Sequence[NoUpdate], any_blocked: bool) -> SkipRound:
        if any_blocked:
            return SkipRound("every usable reply is from a blocked client")
        if not dropped:
            return SkipRound("no replies came")
        # If no reply has ever fitted, the clients and the server don't agree on the model.
        misfit = not self.history.progress.applied and all(x.status == "rejected" for x in dropped)
        return (TooFewClients if misfit else SkipRound)(
            f"no reply was usable (client {dropped[0].client_id!r}: {dropped[0].reason})"
        )

    def _having(self, hook: str) -> list[BoundPlugin]:
        return [plugin for plugin in self.plugins if hook in plugin.hooks]

    def _call(self, plugin: BoundPlugin, hook: str, **arguments: object) -> Any:
        memories = self._aggregation.memories if self._aggregation else self.history.memories
        try:
            return plugin.call(
                hook, round=self.plugins[plugin], memory=memories[plugin.name], **arguments
            )
        except SkipRound as skip:
            self._verdicts.add(plugin.name, skip.scores)
            raise SkipRound(f"{plugin.name}: {skip}") from None


def _as_dict(state: State) -> dict[str, Any]:
    return state if isinstance(state, dict) else dict(state)
