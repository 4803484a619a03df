"""The guard: one run's defenses, history and log."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fedsafe_hooks import (
    ClientUpdate,
    Host,
    Layout,
    NoUpdate,
    Outcome,
    Plugin,
    PluginError,
    Round,
    Server,
    State,
    Values,
)
from fedsafe_hooks.context import AskClients
from fedsafe_plugins.audit.log import held_back, log_round, record, show_log
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.config.reading import ConfigSource, read_config
from fedsafe_plugins.engine import resume, run_checks
from fedsafe_plugins.engine.culprits import CRASHED, Replies, find_culprit
from fedsafe_plugins.engine.history import History
from fedsafe_plugins.engine.identities import Identities
from fedsafe_plugins.engine.monitoring import tolerated
from fedsafe_plugins.engine.plugin_set import PluginSet
from fedsafe_plugins.engine.plugins import BoundPlugin, TooFewClients
from fedsafe_plugins.engine.reply_forms import as_weights
from fedsafe_plugins.engine.resume import Checkpoint, SavedRun
from fedsafe_plugins.engine.round import Judgement
from fedsafe_plugins.engine.server import lend
from fedsafe_plugins.engine.setup_checks import refuse_shared_memory
from fedsafe_plugins.engine.tensor_filter import (
    check_patterns,
    layout_of,
    tensors_in,
    with_other_entries,
)
from fedsafe_plugins.storage.model_files import read_model


class Guard:
    """Judges the rounds of one run.

    `run_round` is all that a training loop needs. An adapter for a toolkit uses a `Session`, which
    splits a round into `judge` and `record` around the toolkit's server step.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.identities = Identities(config)
        self._plugins = PluginSet(config)
        self._history = History()
        self._saved = SavedRun(config)
        self._uncommitted: Judgement | None = None
        self._has_start = False

    @classmethod
    def from_config(cls, config: ConfigSource | Guard = None, *, folder: Path = Path()) -> Guard:
        """Build a guard from a name, "a,b", a list, a mapping, or a YAML, TOML or JSON path.

        None means `auto`. A list may hold `Plugin` instances. A `Guard` is returned as it is.
        `folder` is where relative paths start, for a config that is part of another file.
        """
        return config if isinstance(config, Guard) else cls(read_config(config, folder))

    @property
    def defenses(self) -> dict[str, Plugin]:
        """The listed defenses by name, in order."""
        return dict(self.config.defenses)

    @property
    def host(self) -> Host:
        """What is known of the toolkit."""
        return self._plugins.host

    @property
    def rounds(self) -> int:
        """How many rounds are done, those before a resume included."""
        return self._history.progress.rounds or self._saved.unread_rounds()

    def plugins_with(self, hook: str) -> list[str]:
        """The names of the listed plugins that implement a hook."""
        return [plugin.name for plugin in self._plugins.listed if hook in plugin.hooks]

    def attach(self, host: Host) -> None:
        """Say which toolkit runs the rounds. Raises once, with every need that it can't meet.

        Monitor mode warns instead, and goes without the plugins whose needs those are.
        """
        self._plugins.attach(host)
        self._saved.writes = host.is_main_process

    def knows_none_of(self, client_ids: Iterable[str]) -> bool:
        """Whether there is history of clients, and all of it would attach to nobody."""
        remembers = self._history.remembers
        return remembers() and not any(remembers(self.identities.name(id_)) for id_ in client_ids)

    def check_output_dir(self) -> None:
        """Raise what a start would raise about `output_dir`, and leave it as it is."""
        self._saved.read()

    def resume_point(self, setup: Values | None = None) -> Checkpoint | None:
        """Take `output_dir`, go back to the last round that was saved there, and return it.

        `setup` holds the toolkit's settings, as JSON values, that a resume must not change.
        """
        if (history := self._saved.open(setup)) is not None:
            self._history, self._plugins.server, self._uncommitted = history, None, None
        return self._saved.checkpoint

    def trains_on_from(self, state: State | None, interrupted: bool) -> bool:
        """Whether a toolkit that starts again under this guard means more rounds, not a resume."""
        if not self._history.progress.rounds or self._saved.checkpoint:
            return False
        if not (self.config.output_dir and (self.config.resume or interrupted)):
            return True
        return not interrupted and state is not None and self._saved.holds(self.layout(state))

    def initial_state(self, global_state: State) -> State:
        """The state to start from: the run's latest, `start_from`, a defense's, or this one."""
        layout, self._has_start = self.layout(global_state), True
        start: State
        if checkpoint := self.resume_point():
            start = resume.fitted(checkpoint.state, layout, self._saved.state_file)
        elif self._history.model is not None:
            start = resume.fitted(tensors_in(self._history.model), layout, "The guard")
        elif self.rounds:
            return global_state
        else:
            start = tensors = layout.global_state
            if path := self.config.start_from:
                start = {**start, **resume.fitted(read_model(path), layout, path)}
            for plugin in self._plugins.listed if self.config.enforcing else ():
                start = plugin.call("initial_state", global_state=start) or start
            if start is tensors:
                return global_state
        return with_other_entries(start, global_state)

    def instructions(self, global_state: State) -> dict[str, Values]:
        """What clients pass to `record_evidence` in the coming round. Often empty."""
        instructions: dict[str, Values] = {}
        for plugin, round in self._next_round(global_state, self.host.ask_clients)[1].items():
            with tolerated(self.config):
                memory = self._history.memories[plugin.name]
                values = plugin.call("instruct_clients", round=round, memory=memory)
                instructions |= {} if values is None else {plugin.name: values}
        return instructions

    def run_round(self, global_state: State, replies: Iterable[ClientUpdate | NoUpdate]) -> Outcome:
        """Judge the replies to `global_state`, the state that was broadcast."""
        judgement = self.judge(global_state, replies := list(replies))
        with tolerated(self.config):
            refuse_shared_memory(global_state, replies)
        judgement.review_aggregate(final=not self.host.commits)
        self._uncommitted = judgement if self.host.commits else None
        return self.record(judgement, save=not self.host.commits)

    def commit(self, state: State, server: Values | None = None) -> State:
        """After a loop's own server step: review its result, save the run, and return the model.

        Broadcast the returned model, since a defense may have repaired or rejected `state`.
        """
        if (judgement := self._uncommitted) and judgement.reviewers and not judgement.skip:
            judgement.review_once(tensors_in(state))
            outcome = judgement.outcome()
            state = with_other_entries(outcome.state, state) if self.config.enforcing else state
            if outcome.skip_reason or outcome.notes:
                self._history.progress.applied -= outcome.skip_reason is not None
                log_round(outcome, drilling=False)
                self._saved.log(record(outcome))
        self._history.model, self._uncommitted = state, None
        self._saved.save(self._history, server or {})
        return state

    def judge(self, global_state: State, replies: Iterable[ClientUpdate | NoUpdate]) -> Judgement:
        """Begin a round: everything up to the toolkit's server step."""
        named, ask = self.identities.name_replies(replies), self.host.ask_clients
        layout, plugins = self._next_round(global_state, ask and named.asking(ask))
        others, form = global_state.keys() - layout.global_state.keys(), self.config.clients_send
        if others or form:
            named = named.converted(lambda x: as_weights(x, layout.global_state, form), others)

        def judged(replies: Replies) -> Judgement:
            history = self._history.draft()
            for id_, name in named.names.items():
                for former in self.identities.former_names(id_) if id_ != name else ():
                    history.carry_over(former, name)
            given = replace(named, replies=list(replies))
            views = {plugin: replace(round) for plugin, round in plugins.items()}
            judgement = Judgement(
                self.config, self.host, views, history, layout, given, global_state
            )
            judgement.blind_spots = self._plugins.blind_spots
            judgement.judge()
            return judgement

        try:
            return judged(named.replies)
        except PluginError as error:
            if (culprit := find_culprit(layout, named.replies, judged)) is None:
                raise
            rejected = NoUpdate(culprit, "rejected", f"{CRASHED} ({error})")
            return judged([rejected if x.client_id == culprit else x for x in named.replies])

    def record(self, judgement: Judgement, model: State | None = None, *, save: bool) -> Outcome:
        """End a round: log it, and save it unless `commit` will.

        `model` is the one that the run goes on from, if a toolkit's step has produced it.
        """
        judgement.state = tensors_in(model) if model else judgement.state
        judgement.notes[:0] = self._saved.notes
        outcome, history = judgement.outcome(), judgement.history
        judgement.keep_memories()
        history.note(outcome, stuck=isinstance(judgement.skip, TooFewClients))
        log_round(outcome, drilling=self.config.drill is not None)
        self.identities.warn_of_unmatched(judgement.replies, history.standing)
        if self.config.output_dir:
            self._saved.log(record(outcome), judgement.layout)
        for plugin, round in judgement.plugins.items():
            memory = history.memories[plugin.name]
            with tolerated(self.config, always=plugin.observes):
                plugin.call("post_round", round=round, outcome=outcome, memory=memory)
        history.forget_beyond(self.config.max_clients)
        if save:
            history.model = outcome.state
            self._saved.save(history, {})
        result = judgement.for_toolkit(outcome)
        self._history = history
        run_checks.check_not_stuck(self.config, history.progress)
        return result

    def finish(self) -> None:
        """End the run. Raises if it was never defended, or never got anywhere."""
        if self._saved.unread_rounds():
            self._open()
        self._saved.announce()
        self._saved.release()
        run_checks.check_end(self.config, self._history.progress, self.host.name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all cross-round state to one file, atomically."""
        self._open()
        resume.save_history(path, self.config, self._history)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a saved state. The defenses, their options and the seed must be the same."""
        self._history, self._plugins.server = resume.load_history(path, self.config), None
        self._saved.go_on_from(self._history)

    def layout(self, global_state: State) -> Layout:
        """Which tensors of a state are judged."""
        return layout_of(global_state, self.config)

    def _open(self) -> None:
        if not self._saved.is_open:
            self.resume_point()

    def _next_round(
        self, state: State, ask: AskClients | None
    ) -> tuple[Layout, dict[BoundPlugin, Round]]:
        self._open()
        layout = self.layout(state)
        self._saved.require_reached(layout)
        if (server := self._plugins.server) is not None:
            self._saved.announce()
            return layout, self._views(layout, server, ask)
        show_log()
        with held_back() as blind_spots:
            self._saved.announce()
            self.attach(self.host)
            if not self._history.progress.rounds:
                self._begin_run(state, layout)
            views = self._views(layout, lend(self.config, self.host, layout.global_state), ask)
            blind_spots += self._plugins.blind_spots
        return layout, views

    def _views(
        self, layout: Layout, server: Server, ask: AskClients | None
    ) -> dict[BoundPlugin, Round]:
        config, progress = self.config, self._history.progress
        round = Round(
            progress.rounds + 1,
            layout,
            config.seed if progress.seed is None else progress.seed,
            ask or (lambda questions: {}),
            config.output_dir if self.host.is_main_process else None,
            server,
            self.identities.meant_by,
        )
        return self._plugins.views(round, self._history)

    def _begin_run(self, state: State, layout: Layout) -> None:
        check_patterns(state, layout, self.config)
        if not self._has_start:
            run_checks.check_start_from(self.config, layout)
        # With a known seed, attackers could compute every random choice of the defenses.
        if self.host.deployed and "seed" not in self.config.model_fields_set:
            self._history.progress.seed = secrets.randbits(63)
