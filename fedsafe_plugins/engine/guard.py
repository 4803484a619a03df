"""The guard: one run's defenses, history and log."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fedsafe_hooks import (
    ClientUpdate,
    ConfigError,
    FedSafeError,
    Host,
    Layout,
    NoUpdate,
    Outcome,
    Plugin,
    Round,
    Server,
    State,
    Values,
)
from fedsafe_hooks.context import AskClients
from fedsafe_plugins.audit.log import log_round, record, show_log
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.config.reading import ConfigSource, read_config
from fedsafe_plugins.engine import resume
from fedsafe_plugins.engine.aggregation import TooFewClients
from fedsafe_plugins.engine.history import History
from fedsafe_plugins.engine.identities import Identities
from fedsafe_plugins.engine.plugins import BoundPlugin, bind
from fedsafe_plugins.engine.resume import Checkpoint, SavedRun
from fedsafe_plugins.engine.round import Judgement
from fedsafe_plugins.engine.server import lend
from fedsafe_plugins.engine.tensor_filter import check_patterns, layout_of
from fedsafe_plugins.storage.model_files import read_model

MAX_STUCK_ROUNDS = 5


class Guard:
    """Judges the rounds of one run.

    `run_round` is all that a training loop needs. An adapter for a toolkit uses a `Session`, which
    splits a round into `judge` and `record` around the toolkit's server step.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.identities = Identities(config)
        self._plugins = bind(config)
        self._history = History()
        self._saved = SavedRun(config)
        self._host = Host()
        self._server: Server | None = None
        """Set once the plugins have been started."""
        self._uncommitted: Judgement | None = None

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
    def rounds(self) -> int:
        """How many rounds are done, those before a resume included."""
        return self._history.progress.rounds or self._saved.unread_rounds()

    def plugins_with(self, hook: str) -> list[str]:
        """The names of the listed plugins that implement a hook."""
        return [plugin.name for plugin in self._plugins if hook in plugin.hooks]

    def attach(self, host: Host) -> None:
        """Say which toolkit runs the rounds. Raises once, with every need that it can't meet."""
        unmet = [need for each in self._plugins for need in each.unmet_needs(host, self.config)]
        if unmet := [*host.problems, *unmet]:
            raise ConfigError("\n".join(unmet))
        self._host = host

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
            self._history, self._server, self._uncommitted = history, None, None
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
        layout = self.layout(global_state)
        if checkpoint := self.resume_point():
            return resume.fitted(checkpoint.state, layout, self._saved.state_file)
        if self.rounds:
            reached = self._history.model
            return global_state if reached is None else resume.fitted(reached, layout, "The guard")
        if path := self.config.start_from:
            global_state = {**global_state, **resume.fitted(read_model(path), layout, path)}
        for plugin in self._plugins if self.config.enforcing else ():
            global_state = plugin.call("initial_state", global_state=global_state) or global_state
        return global_state

    def instructions(self, global_state: State) -> dict[str, Values]:
        """What clients pass to `record_evidence` in the coming round. Often empty."""
        rounds = self._next_round(self.layout(global_state), self._host.ask_clients)
        memories = self._history.memories
        return {
            plugin.name: values
            for plugin, round in rounds.items()
            if (
                values := plugin.call("instruct_clients", round=round, memory=memories[plugin.name])
            )
            is not None
        }

    def run_round(self, global_state: State, replies: Iterable[ClientUpdate | NoUpdate]) -> Outcome:
        """Judge the replies to `global_state`, the state that was broadcast."""
        judgement = self.judge(global_state, replies)
        judgement.review_aggregate(final=not self._host.commits)
        self._uncommitted = judgement if self._host.commits else None
        return self.record(judgement, save=not self._host.commits)

    def commit(self, state: State, server: Values | None = None) -> State:
        """After a loop's own server step: review its result, save the run, and return the model.

        Broadcast the returned model, since a defense may have repaired or rejected `state`.
        """
        if (judgement := self._uncommitted) and judgement.reviewers and not judgement.skip:
            judgement.review_once(state)
            outcome = judgement.outcome()
            state = outcome.state if self.config.enforcing else state
            if outcome.skip_reason or outcome.notes:
                self._history.progress.applied -= outcome.skip_reason is not None
                log_round(outcome, drilling=False)
                self._saved.log(record(outcome))
        self._history.model, self._uncommitted = state, None
        self._saved.save(self._history, self.layout, server or {})
        return state

    def judge(self, global_state: State, replies: Iterable[ClientUpdate | NoUpdate]) -> Judgement:
        """Begin a round: everything up to the toolkit's server step."""
        layout, named = self.layout(global_state), self.identities.name_replies(replies)
        ask = self._host.ask_clients
        plugins = self._next_round(layout, ask and named.asking(ask))
        history = self._history.draft()
        for id_, name in named.names.items():
            for former in self.identities.former_names(id_) if id_ != name else ():
                history.carry_over(former, name)
        judgement = Judgement(self.config, self._host, plugins, history, layout, named)
        judgement.judge()
        return judgement

    def record(self, judgement: Judgement, model: State | None = None, *, save: bool) -> Outcome:
        """End a round: log it, and save it unless `commit` will.

        `model` is the one that the run goes on from, if a toolkit's step has produced it.
        """
        judgement.state = model or judgement.state
        outcome, history = judgement.outcome(), judgement.history
        judgement.keep_memories()
        history.note(outcome, stuck=isinstance(judgement.skip, TooFewClients))
        log_round(outcome, drilling=self.config.drill is not None)
        if self.config.output_dir:
            self._saved.log(record(outcome), judgement.layout)
        for plugin, round in judgement.plugins.items():
            memory = history.memories[plugin.name]
            plugin.call("post_round", round=round, outcome=outcome, memory=memory)
        history.forget_beyond(self.config.max_clients)
        if save:
            history.model = outcome.state
            self._saved.save(history, self.layout, {})
        result = judgement.replies.for_toolkit(outcome)
        self._history = history
        if self.config.enforcing and history.progress.stuck_in_a_row >= MAX_STUCK_ROUNDS:
            raise FedSafeError(
                f"{history.progress.stuck_in_a_row} rounds in a row were too small: "
                f"{outcome.skip_reason}. Sample more clients per round, or list a defense that "
                "needs fewer."
            )
        return result

    def finish(self) -> None:
        """End the run. Raises if it was never defended, or never got anywhere."""
        progress, self._history.model = self._history.progress, None
        self._saved.release()
        if not self.rounds:
            raise FedSafeError(
                f"The run ended with no round guarded: {self._host.name} never aggregated through "
                "the guard. Attach it before training starts, and train for at least one round."
            )
        if self.config.enforcing and progress.rounds and not progress.applied:
            raise FedSafeError(
                f"All {progress.rounds} rounds were skipped, so the model is untrained. "
                f"The last one: {progress.last_skip}."
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all cross-round state to one file, atomically."""
        self._open()
        resume.save_history(path, self.config, self._history)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a saved state. The defenses, their options and the seed must be the same."""
        self._history, self._server = resume.load_history(path, self.config), None
        self._saved.go_on_from(self._history)

    def layout(self, global_state: State) -> Layout:
        """Which tensors of a state are judged."""
        return layout_of(global_state, self.config.include, self.config.exclude)

    def _open(self) -> None:
        if not self._saved.is_open:
            self.resume_point()

    def _next_round(self, layout: Layout, ask: AskClients | None) -> dict[BoundPlugin, Round]:
        self._open()
        self._saved.require_reached(layout)
        config, number = self.config, self._history.progress.rounds + 1
        if starting := self._server is None:
            show_log()
            self.attach(self._host)
            if number == 1:
                check_patterns(layout, config.include, config.exclude)
        server = self._server or lend(config, self._host, layout.global_state)
        round = Round(number, layout, config.seed, ask or (lambda _: {}), config.output_dir, server)
        rounds = {plugin: plugin.view(round) for plugin in self._plugins}
        for plugin, view in rounds.items() if starting else ():
            host, memory = replace(self._host, model=server.model), self._history.memories
            plugin.call("start_run", round=view, host=host, memory=memory[plugin.name])
        self._server = server
        return rounds
