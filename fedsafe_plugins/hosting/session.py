"""All that adapters have in common. An adapter only converts types and finds its toolkit's seam."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from fedsafe_hooks import (
    ConfigError,
    Evidence,
    FedSafeError,
    Host,
    NoUpdate,
    Outcome,
    SkipRound,
    State,
    Values,
)
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.config.reading import ConfigSource
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.engine.monitoring import tolerated
from fedsafe_plugins.engine.reply_forms import SIGNS
from fedsafe_plugins.engine.round import Judgement
from fedsafe_plugins.engine.tensor_filter import tensors_in, with_other_entries
from fedsafe_plugins.engine.well_formed import is_dense
from fedsafe_plugins.hosting.handover import hand_over, with_sane_metrics
from fedsafe_plugins.hosting.launcher.reports import report
from fedsafe_plugins.hosting.metrics import is_count
from fedsafe_plugins.hosting.repairs import IntegerBuffers, count_overflows, repaired
from fedsafe_plugins.hosting.replies import (
    Handover,
    Original,
    Reply,
    as_update,
    unpack_evidence,
)
from fedsafe_plugins.hosting.side_state import SideState
from fedsafe_plugins.storage.codec import copy_values

# Saved beside the optimiser's state.
PARTITIONS_KEY, UNJUDGED_KEY = "nodes", "unjudged_rounds"

Step = Callable[[Handover], State | None]
"""Runs the toolkit's aggregation and server step. Returns its new model, or None if it has none."""


@dataclass(frozen=True)
class Toolkit:
    """How a session reaches the state that a toolkit's server keeps."""

    set_model: Callable[[State], object] = lambda state: None
    """Called whenever the run goes on from a model that the toolkit didn't produce itself."""
    get_optimizer: Callable[[], Values] = dict
    set_optimizer: Callable[[Values], object] = lambda values: None
    """The server optimiser's state, as tensors and JSON values: for a resume or a rollback."""
    same_metrics: bool = False
    """It raises unless all replies have the same metrics."""


@dataclass(frozen=True, eq=False)
class RoundResult:
    """How a round ended."""

    state: State | None
    """The model to broadcast, or None if the toolkit should keep the one that it has."""
    applied: bool
    metrics: dict[str, int]
    """Counts to add to the toolkit's own metrics."""


class Session:
    """One toolkit's run under a guard.

    session = Session(config, Host(...), Toolkit(...))
    state = session.start(state)
    for each round that isn't `session.is_done`:
        instructions = session.broadcast(state)
        state = session.aggregate(replies, step).state or state
    session.finish()
    """

    def __init__(
        self,
        config: ConfigSource | Guard,
        host: Host,
        toolkit: Toolkit | None = None,
        setup: Values | None = None,
    ) -> None:
        """`setup` holds the toolkit's settings, as JSON values, that a resume must not change."""
        self.guard, self.host = Guard.from_config(config), host
        self.resumed_after = 0
        """How many of the toolkit's rounds were done before this start."""
        self.sent: State = {}
        """The model that clients were last sent."""
        self.started = False
        self.partitions: list[str] = []
        """A simulation's client ids by partition, as its first run drew them."""
        self._start: State | None = None
        """The model to start from, for as long as the toolkit may still hold another."""
        self._earlier_ids: dict[str, str] | None = None
        self._sampled: Collection[str] = ()
        self._toolkit, self._setup = toolkit or Toolkit(), setup
        self._enforcing = self.guard.config.enforcing
        self._running = self._has_model = self._resuming = self._ever_answered = False
        self._integers = IntegerBuffers()
        self._side_state = SideState()
        self._judging = False
        self._unjudged = 0
        """How many rounds monitor mode couldn't judge, which the guard's count lacks."""
        self._unsaved: State | None = None
        self.describe()

    def describe(self, **facts: object) -> None:
        """Add to the `Host` what the adapter has only now found out. Refuses what can't work."""
        self.host = replace(self.host, **facts)  # type: ignore[arg-type]
        if self.guard.config.clients_send in SIGNS and not self.host.own_rule:
            problem = (
                f"clients_send is {self.guard.config.clients_send}, and {self.host.name} would "
                "take their mean for the model. Use an aggregation of your own that applies them."
            )
            self.host = replace(self.host, problems=tuple({*self.host.problems, problem}))
        self.guard.attach(self.host)

    def work_around(self, fix: Callable[[], object]) -> None:
        """Apply a fix that changes what the toolkit does. Monitor mode leaves the toolkit alone."""
        if self._enforcing:
            fix()

    def start(self, state: State | None) -> State | None:
        """The model to start from: `state` itself, unless the run resumes or a setting says so.

        An adapter that has no model yet passes None, and learns `resumed_after` all the same.
        """
        guard, interrupted = self.guard, self._running
        self.resumed_after, self._running, self._unsaved = 0, False, None
        self.started, self._start, self._earlier_ids = state is not None, None, None
        self._integers.note(state or {})
        if self.host.problems:
            return state
        judgeable = state if state and self._can_judge(state) else None
        if guard.trains_on_from(judgeable, interrupted):
            return state
        checkpoint = guard.resume_point(self._setup)
        start = guard.initial_state(judgeable) if judgeable else checkpoint and checkpoint.state
        if start and start is not state:
            self._integers.note(start)
            self._toolkit.set_model(start)
            self.started, self._start = True, start
        if checkpoint:
            optimizer = dict(checkpoint.server)
            self._unjudged = optimizer.pop(UNJUDGED_KEY, 0)
            self.resumed_after = checkpoint.rounds + self._unjudged
            self._has_model = self._resuming = True
            self.partitions = optimizer.pop(PARTITIONS_KEY, [])
            self._toolkit.set_optimizer(optimizer)
            report("guarded")
        return start or state

    def is_done(self, number: int) -> bool:
        """Whether a resumed run must pass idly through this round. Numbers start at 1."""
        return self._resuming and number <= self.resumed_after

    def model_to_send(self, state: State) -> State:
        """For a toolkit whose loop may never have been given the start: `state`, or that start."""
        if not self.started:
            self.start(state)
        return self._start or state

    def identify(self, connected: Iterable[str], partitions: Sequence[str] = ()) -> None:
        """For a toolkit whose ids may change between runs. Call it before each broadcast.

        A simulation also gives its ids by partition, by which its history is then kept.
        """
        if self._earlier_ids is None:
            if partitions and len(self.partitions) not in (0, len(partitions)):
                raise ConfigError(
                    f"The saved run simulated {len(self.partitions)} nodes, and this one has "
                    f"{len(partitions)}, so history would attach to the wrong data. Use the same "
                    "number, or start afresh."
                )
            self._earlier_ids = dict(zip(partitions, self.partitions, strict=False))
            self.guard.identities.rename(self._earlier_ids)
            if self._resuming and self.guard.knows_none_of(connected):
                raise ConfigError(
                    "None of the connected clients is one that the saved run knew, so its history "
                    "would attach to nobody. Map the new ids to the old ones under `names`, and "
                    "authenticate clients, so that they keep their ids."
                )
        self.partitions = [self._earlier_ids.get(id_, id_) for id_ in partitions]
        self.guard.identities.number(partitions)

    def broadcast(self, state: State, sampled: Collection[str] = (), problem: str = "") -> Values:
        """Begin a round. Returns what its clients pass to `record_evidence`, which is often empty.

        The session keeps `state`, so pass a copy if the toolkit will overwrite it. Whoever is
        among `sampled` and gives no reply is logged as lost. `problem` says why this round can't be
        guarded, if it can't.
        """
        self.commit()
        self._integers.note(state)
        self._running, self._sampled = True, sampled
        self.sent = self._integers.restored(state)
        self._judging = False
        with tolerated(self.guard.config):
            if problem:
                raise ConfigError(problem)
            if not self.host.problems:
                instructions, self._judging = self.guard.instructions(self.sent), True
                return instructions
        return {}

    def aggregate(self, replies: Iterable[Reply | NoUpdate], step: Step) -> RoundResult:
        """Judge the replies, run the toolkit's step on what is left, review it, and save the run.

        `step` isn't called in a skipped round. Under `Host.repeatable_step` it may be called again.
        """
        if not self._judging or self.host.problems:
            return self._pass_through(step)
        replies, self._resuming = list(replies), False
        received = [x for x in replies if isinstance(x, Reply)]
        received = self._side_state.screen(received, self.sent, may_need=self.host.own_rule)
        if not self._enforcing:
            received = [replace(x, state=self._integers.restored(x.state)) for x in received]
        updates = [as_update(reply, self.sent, not self.host.own_rule) for reply in received]
        errors = {x.client_id: x.reason for x in replies if isinstance(x, NoUpdate)}
        # A server may report a missing client under its own id.
        reason = next((x for id_, x in errors.items() if id_ not in self._sampled), "no reply came")
        silent = set(self._sampled or errors) - {reply.id for reply in received}
        lost = [NoUpdate(id_, "lost", errors.get(id_, reason)) for id_ in silent]
        judgement = self.guard.judge(self.sent, [*updates, *lost])
        if self._enforcing:
            state = self._enforce(judgement, received, step)
        else:
            state = self._monitor(judgement, step)
        self._has_model |= state is not None
        model = self._integers.restored(state or self.sent)
        outcome = self.guard.record(judgement, model, save=False)
        self._unsaved = model
        if not self.host.commits:
            self.commit()
        report("guarded")
        start, self._start = self._start, None
        return RoundResult(state or start, state is not None, _counts(outcome))

    def commit(self) -> None:
        """Save the last round. Under `Host.commits` that waits for this call, or the next round."""
        model, self._unsaved = self._unsaved, None
        if model is not None and self.guard.config.output_dir:
            own = {PARTITIONS_KEY: self.partitions, UNJUDGED_KEY: self._unjudged}
            with tolerated(self.guard.config):
                self.guard.commit(model, {**self._toolkit.get_optimizer(), **own})

    def sub_model_problem(self, state: State, sent: Iterable[State]) -> str:
        """Say so if any of the states that clients get is only a part of the global one."""
        for each in sent:
            keys = self.guard.layout(state).keys if self._can_judge(state) else []
            fits = [is_dense(x := each.get(key)) and x.shape == state[key].shape for key in keys]
            if not (all(fits) or each.keys().isdisjoint(keys)):
                key = keys[fits.index(False)]
                return (
                    f"{self.host.name} sends some clients only a part of the model, so their "
                    f"replies can't be compared with it, for example at {key!r}. "
                    "Send every client the whole model, or list such tensors under `exclude`."
                )
        return ""

    def read_answers(self, answers: Mapping[str, object], advice: str) -> dict[str, Evidence]:
        """Decode the answers to `Host.ask_clients`. If none has ever come, raise with `advice`."""
        readable: dict[str, Evidence] = {}
        for id_, data in answers.items():
            with suppress(FedSafeError):
                readable |= {id_: answer} if (answer := unpack_evidence(data)) else {}
        self._ever_answered |= bool(readable)
        if not self._ever_answered:
            raise ConfigError(f"no client answered the server's question. {advice}")
        return readable

    def screen_evaluations(self, replies: Sequence[Reply], counted: bool) -> list[Reply] | None:
        """The evaluation replies that can be averaged, or None to use the original ones.

        `counted` says that the toolkit weighs them by their counts.
        """
        if not self._enforcing:
            return None
        replies = [reply for reply in replies if not self.guard.identities.is_blocked(reply.id)]
        counted = counted or any(is_count(reply.count) for reply in replies)
        usable = [
            reply
            for reply in SideState().screen(replies, self.sent)
            if not reply.problem and (is_count(reply.count) or not counted)
        ]
        if dropped := len(replies) - len(usable):
            logger.warning("fedsafe: left out %d unusable evaluation replies", dropped)
        return self._with_sane_metrics(usable)

    def finish(self) -> None:
        """End the run. Raises if no round was guarded, or none changed the model."""
        self.commit()
        self._running = False
        self.guard.finish()
        if self._enforcing and not self._has_model:
            raise FedSafeError(
                f"{self.host.name} returned no model in any round, so it is untrained. "
                "See the toolkit's log: it may need more replies than were left."
            )

    def _can_judge(self, state: State) -> bool:
        try:
            return bool(self.guard.layout(state))
        except ConfigError:
            if self._enforcing:
                raise
            return False

    def _pass_through(self, step: Step) -> RoundResult:
        if self._enforcing:
            raise ConfigError(
                f"{self.host.name} aggregated before it had configured a round, so there is no "
                "global state to judge against. Begin each round through the guarded strategy."
            )
        self._unjudged += 1
        report("guarded")  # Monitor mode has warned, and the run must not fail for it.
        state = step(Original())
        return RoundResult(state, state is not None, {})

    def _monitor(self, judgement: Judgement, step: Step) -> State | None:
        try:
            state = step(Original())
        except Exception:
            # The verdicts may tell why the toolkit failed.
            self.guard.record(judgement, save=False)
            raise
        if state is not None and judgement.reviewers:
            judgement.review_once(tensors_in(self._integers.restored(state)))
        return state

    def _enforce(self, judgement: Judgement, replies: list[Reply], step: Step) -> State | None:
        toolkit, repeatable = self._toolkit, self.host.repeatable_step
        if not repeatable:
            judgement.review_aggregate(final=False)
        # An adaptive optimiser squares a change, which soon overflows in 16 bits.
        halves = [k for k in judgement.layout.keys if self.sent[k].dtype is torch.float16]
        before = copy_values(toolkit.get_optimizer()) if judgement.reviewers or halves else {}
        while not judgement.skip:
            outcome = judgement.for_toolkit(judgement.outcome())
            kept = self._with_sane_metrics([x for x in replies if x.id in outcome.shares])
            if (stepped := step(hand_over(outcome, kept, replies, self.sent, self.guard))) is None:
                return None
            # Under central DP, only noised values may be published.
            exact = None if self.host.central_dp else outcome
            state = repaired(stepped, self.sent, self._integers, judgement.layout.excluded, exact)
            tensors = state if all(map(is_dense, state.values())) else tensors_in(state)
            after = [[tensors.get(key) for key in halves], halves and toolkit.get_optimizer()]
            if halves and count_overflows(after) > count_overflows(before):
                judgement.reject(SkipRound("the server's step overflowed the range of float16"))
            else:
                (judgement.review if repeatable else judgement.review_once)(tensors)
            if (accepted := judgement.state) is not None:
                accepted = state if accepted is tensors else with_other_entries(accepted, state)
                if accepted is not stepped:
                    toolkit.set_model(accepted)
                return accepted
            toolkit.set_model(self.sent)
            toolkit.set_optimizer(copy_values(before))
        return None

    def _with_sane_metrics(self, replies: Sequence[Reply]) -> list[Reply]:
        ratio = self.guard.config.max_examples_ratio
        return with_sane_metrics(replies, ratio, self._toolkit.same_metrics)


def _counts(outcome: Outcome) -> dict[str, int]:
    return {
        "fedsafe-flagged": len(outcome.flagged),
        "fedsafe-watched": len(outcome.watched),
        "fedsafe-lost": sum(verdict.status == "lost" for verdict in outcome.verdicts.values()),
        "fedsafe-skipped": int(outcome.skip_reason is not None),
    }
