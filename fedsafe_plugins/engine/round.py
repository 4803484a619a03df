"""One round, from replies to outcome."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fedsafe_hooks import (
    FLAG_BELOW,
    Changes,
    ClientUpdate,
    ConfigError,
    Evidence,
    FedSafeError,
    Host,
    Layout,
    NoUpdate,
    Outcome,
    Round,
    Score,
    SkipRound,
    State,
)
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.engine import screening, setup_checks
from fedsafe_plugins.engine.aggregation import Aggregation, weighs
from fedsafe_plugins.engine.averaging import WeightedChanges
from fedsafe_plugins.engine.history import History
from fedsafe_plugins.engine.identities import NamedReplies
from fedsafe_plugins.engine.plugins import BoundPlugin, TooFewClients
from fedsafe_plugins.engine.results import checked_review
from fedsafe_plugins.engine.tensor_filter import with_other_entries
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
        global_state: State,
    ) -> None:
        self._global_state = global_state
        self.plugins, self.history, self.layout, self.replies = plugins, history, layout, replies
        self.number = history.progress.rounds + 1
        self.reviewers = self._having("post_aggregate")
        self.skip: SkipRound | None = None
        self.state: State | None = None
        """The model to broadcast, once `review` has seen one."""
        self.notes: list[str] = []
        self.blind_spots: tuple[str, ...] = ()
        self._config, self._host = config, host
        self._seconds = 0.0
        self._drilled: Collection[str] = ()
        self._aggregation: Aggregation | None = None
        self._verdicts = VerdictBuilder([], [], ())
        self._finite: Changes | None = None

    def judge(self) -> None:
        """Run every step up to the toolkit's own."""
        with self._timed():
            screened = self._screen(self.replies.replies)
            self._finite = screened.finite
            changes, dropped = self._stage_drill(screened.changes, screened.dropped)
            self._verdicts = VerdictBuilder(changes.ids, dropped, self.replies.trusted)
            if blocked := self.replies.blocked.intersection(changes.ids):
                self._verdicts.add("operator", dict.fromkeys(blocked, Score(0, "blocked")))
                changes = changes.select([i for i, x in enumerate(changes.ids) if x not in blocked])
            if not self.history.progress.applied:
                self._check_setup(screened.changes)
            if not changes:
                raise self._nobody_left(dropped, bool(blocked))
            self._blamed = len(blocked) + sum(reply.status == "rejected" for reply in dropped)
            self._sampled = len(changes) + len(blocked) + len(dropped)
            self._left_out = self._too_demanding(self.plugins, len(changes), self._blamed)
            self._check_evidence_came(changes)
            self._scored = self._score(changes)
            self._aggregate()

    def review(self, state: State) -> bool:
        """Let the defenses accept, repair or reject a model.

        False if they blamed a client, and the round has been aggregated again without it.
        """
        self.state, notes = None, []
        with self._timed():
            if self._aggregation and self._config.enforcing:
                state = self._aggregation.result.with_valid_variances(_as_dict(state))
            reviewers = self.reviewers if self._aggregation else []
            for plugin in (x for x in reviewers if x not in self._left_out):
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
        verdicts, survivors = self._verdicts, WeightedChanges(Changes(self.layout, []), [])
        if self._aggregation:
            verdicts, survivors = self._aggregation.verdicts(verdicts), self._aggregation.result
        if not self._config.enforcing and self._finite:
            survivors = WeightedChanges(self._finite, screening.claimed_counts(self._finite))
        state = self.state
        return Outcome(
            number=self.number,
            verdicts=verdicts.verdicts(self.replies.connections, self._drilled),
            shares=dict(zip(survivors.changes.ids, survivors.shares.tolist(), strict=True)),
            skip_reason=None if self.skip is None else str(self.skip),
            enforced=self._config.enforcing,
            seconds=self._seconds,
            notes=(*(self._aggregation.notes if self._aggregation else ()), *self.notes),
            blind_spots=self.blind_spots,
            _state=lambda: survivors.state if state is None else _as_dict(state),
            _survivors=survivors.updates,
        )

    def for_toolkit(self, outcome: Outcome) -> Outcome:
        """An outcome under the ids that the replies came with, and with the state's every entry."""
        whole = outcome
        if self._global_state is not self.layout.global_state:
            whole = replace(
                outcome,
                _state=lambda: _as_dict(with_other_entries(outcome.state, self._global_state)),
            )
        return self.replies.for_toolkit(whole)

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
        except FedSafeError as error:
            if self._config.enforcing:
                raise
            logger.error("fedsafe can't judge round %d: %s", self.number, error)
            self.reject(SkipRound(f"it couldn't be judged: {error}"))
            if self._finite is None:
                replies = self.replies.replies
                self._finite = screening.screen(self.layout, replies, self._config, []).finite
        self._seconds += time.perf_counter() - started

    def _screen(self, replies: Sequence[ClientUpdate | NoUpdate]) -> screening.Screened:
        needs = [plugin.needs for plugin in self.plugins if plugin.judges]
        return screening.screen(self.layout, replies, self._config, needs, self._check_evidence)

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
            replies = [attacks.get(update.client_id, update) for update in changes.updates]
            screened = self._screen([*replies, *dropped])
            return screened.changes, screened.dropped
        return changes, dropped

    def _check_setup(self, changes: Changes) -> None:
        if not changes:
            setup_checks.refuse_masked(self.layout, self.replies.replies)
        elif self._config.clients_send is None and any(plugin.judges for plugin in self.plugins):
            setup_checks.refuse_differences(self.layout, changes.updates)

    def _too_demanding(
        self, plugins: Iterable[BoundPlugin], usable: int, blamed: int
    ) -> list[BoundPlugin]:
        return [x for x in plugins if not x.can_judge(usable, self._sampled, blamed)]

    def _check_evidence_came(self, changes: Changes) -> None:
        for plugin in (plugin for plugin in self.plugins if plugin not in self._left_out):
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
        for plugin in (x for x in self._having("score_clients") if x not in self._left_out):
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
            self._run(aggregation, without=())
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
            self._run(aggregation, without)
        except SkipRound:
            return None
        return aggregation.result.state

    def _new_aggregation(self, plugins: Mapping[BoundPlugin, Round]) -> Aggregation:
        memories, repeats = self.history.memories, bool(self.reviewers)
        return Aggregation(plugins, memories, self._verdicts, repeats, self._host.own_rule)

    def _run(self, aggregation: Aggregation, without: Collection[str]) -> None:
        survivors = self._weigh(without)
        left, flagged = len(survivors.changes), len(self._scored.changes) - len(survivors.changes)
        # A scorer's need is of the whole round, not of what its own scores leave.
        others = [x for x in self.plugins if "score_clients" not in x.hooks]
        left_out = [*self._left_out, *self._too_demanding(others, left, self._blamed + flagged)]
        # The median of two is their mean, which either of them could move at will.
        limit = any(left < 3 <= x.needs.clients for x in others if "aggregate" in x.hooks)
        limit |= any(plugin.needs.limit for plugin in self.plugins)
        aggregation.run(survivors, dict.fromkeys(left_out), limit)

    def _weigh(self, without: Collection[str]) -> WeightedChanges:
        """The survivors, each weighing its count times its trust."""
        scored, ids = self._scored, self._scored.changes.ids
        rules = self._having("aggregate")
        takes_weights = not self._host.own_rule and all(map(weighs, rules))
        trust = [0 if id_ in without else self._verdicts.weight(id_) for id_ in ids]
        if (
            not any(plugin.needs.decides_skip for plugin in self.plugins)
            and max(trust) < FLAG_BELOW
        ):
            raise SkipRound("every client was flagged")
        kept = [
            i
            for i, weight in enumerate(trust)
            if scored.counts[i] * weight > 0 and (takes_weights or weight >= FLAG_BELOW)
        ]
        if not kept:
            raise SkipRound("every client was flagged")
        counts = [scored.counts[i] for i in kept]
        if rules and takes_weights and len(kept) > 2:
            # A robust rule fails once one client has half the weight, so a claim earns two fifths.
            total = sum(counts)
            counts = [min(count, (total - count) * 2 / 3) for count in counts]
        weights = [count * trust[i] for count, i in zip(counts, kept, strict=True)]
        return replace(scored, changes=scored.changes.select(kept), counts=weights)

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
