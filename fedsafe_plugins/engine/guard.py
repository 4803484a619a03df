"""The guard: one run's defenses, history and log."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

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
    State,
    Values,
)
from fedsafe_hooks.context import AskClients
from fedsafe_plugins.audit.log import log_round, logger, record, show_log
from fedsafe_plugins.config.model import Config, ConfigSource, read_config
from fedsafe_plugins.engine.history import History, require_same
from fedsafe_plugins.engine.identities import Identities
from fedsafe_plugins.engine.round import Judgement
from fedsafe_plugins.engine.tensor_filter import check_patterns, layout_of
from fedsafe_plugins.loading.binding import BoundPlugin, bind
from fedsafe_plugins.storage.codec import read_file, write_file
from fedsafe_plugins.storage.model_files import Checkpoint, fitted, is_among, landmarks, read_model
from fedsafe_plugins.storage.run_folder import STATE_FORMAT, STATE_VERSION, RunFolder

MAX_STUCK_ROUNDS = 5


class Guard:
    """Judges the rounds of one run.

    `run_round` is all that a training loop needs. An adapter also calls `attach` at set-up,
    `resume_point` and `initial_state` before the run, `instructions` before clients train,
    `commit` after its server step, and `finish`.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._plugins = bind(config)
        self._history = History(config, self._plugins)
        self._roster = Identities(config)
        self._folder = RunFolder(config.output_dir) if config.output_dir else None
        self._host = Host()
        self._opened = self._started = False
        self._checkpoint: Checkpoint | None = None
        self._setup: Values = {}
        self._landmarks: list[Tensor] = []
        """Of the state last broadcast, and of the one last saved."""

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
    def enforcing(self) -> bool:
        """False in monitor mode, where an adapter hands the toolkit its original replies."""
        return self.config.mode == "enforce"

    @property
    def rounds(self) -> int:
        """How many rounds are done, those before a resume included."""
        self.resume_point()
        return self._history.progress.rounds

    def having(self, hook: str) -> list[str]:
        """The names of the listed plugins that implement a hook."""
        return [plugin.name for plugin in self._plugins if hook in plugin.hooks]

    def attach(self, host: Host) -> None:
        """Say which toolkit runs the rounds. Raises once, with every need that it can't meet."""
        unmet = [need for each in self._plugins for need in each.unmet_needs(host, self.enforcing)]
        if unmet:
            raise ConfigError("\n".join(unmet))
        self._host = host

    def rename(self, names: Mapping[str, str]) -> None:
        """From now on, keep each of these connections' history under the given name."""
        self._roster.rename(names)

    def knows_none_of(self, client_ids: Iterable[str]) -> bool:
        """Whether there is history of clients, and all of it would attach to nobody."""
        remembers = self._history.remembers
        return remembers() and not any(remembers(self._roster.name(id_)) for id_ in client_ids)

    def check_output_dir(self) -> None:
        """Raise what a start would raise about `output_dir`, and leave it as it is."""
        self._read_folder()

    def resume_point(self, setup: Values | None = None) -> Checkpoint | None:
        """Take `output_dir`. In a resumed run that has judged nothing yet, say where it stands.

        `setup` holds those of the toolkit's settings, as JSON values, that a resume must not
        change. It counts in the first call.
        """
        if self._folder and not self._opened:
            show_log()
            self._setup = setup or self._setup
            self._folder.hold()
            saved = self._read_folder()
            self._folder.roll_back_to(saved)
            if saved and not self._history.progress.rounds:
                self._history.restore(saved)
                self._landmarks = saved["landmarks"]
                rounds = self._history.progress.rounds
                self._checkpoint = Checkpoint(rounds, saved["model"], saved["server"])
                logger.info("fedsafe: going on after round %d", rounds)
            elif self.config.resume and not saved:
                logger.info("fedsafe: nothing to resume in %s yet", self.config.output_dir)
            self._opened = True
        return self._checkpoint

    def initial_state(self, global_state: State) -> State:
        """The state to start from: the saved one, `start_from`, a defense's, or `global_state`."""
        if self._folder and (checkpoint := self.resume_point()):
            return fitted(checkpoint.state, self._layout(global_state), self._folder.state_file)
        if self.rounds:
            return global_state
        if path := self.config.start_from:
            global_state = {
                **global_state,
                **fitted(read_model(path), self._layout(global_state), path),
            }
        for plugin in self._plugins if self.enforcing else ():
            global_state = plugin.call("initial_state", global_state=global_state) or global_state
        return global_state

    def instructions(self, global_state: State) -> dict[str, Values]:
        """What clients pass to `record_evidence` in the coming round. Often empty."""
        rounds = self._next_round(self._layout(global_state), self._host.ask_clients)
        return {
            plugin.name: values
            for plugin, round in rounds.items()
            if (values := plugin.call("instruct_clients", round=round)) is not None
        }

    def run_round(self, global_state: State, replies: Iterable[ClientUpdate | NoUpdate]) -> Outcome:
        """Judge the replies to `global_state`, the state that was broadcast."""
        layout, roll, host = self._layout(global_state), self._roster.call(replies), self._host
        plugins = self._next_round(layout, host.ask_clients and roll.asking(host.ask_clients))
        history, progress = self._history, self._history.progress
        for id_, name in roll.names.items():
            for former in self._roster.former_names(id_) if id_ != name else ():
                history.carry_over(former, name)
        judgement = Judgement(self.config, host, plugins, has_applied=progress.applied > 0)
        outcome = judgement.run(progress.rounds + 1, layout, roll)
        history.note(outcome, judgement.stuck)
        self._checkpoint = None
        log_round(outcome, drilling=self.config.drill is not None)
        if self._folder:
            self._folder.append(record(outcome))
            self._landmarks = [landmarks(layout)]
        for plugin, round in plugins.items():
            plugin.call("post_round", round=round, outcome=outcome)
        history.forget_excess()
        if self._folder and not host.commits:
            self.commit(outcome.state)
        if self.enforcing and progress.stuck_in_a_row >= MAX_STUCK_ROUNDS:
            raise FedSafeError(
                f"{progress.stuck_in_a_row} rounds in a row were too small: {outcome.skip_reason}. "
                "Mend that, sample more clients a round, or list a defense that needs fewer."
            )
        return roll.for_toolkit(outcome)

    def commit(self, state: State, server: Values | None = None) -> None:
        """With `output_dir`, save the run as it stands after the last round's server step."""
        if self._folder and self._landmarks:
            self._landmarks[1:] = [landmarks(self._layout(state))]
            run = {"setup": self._setup, "landmarks": self._landmarks, "server": server or {}}
            self._folder.save({**self._history.dump(), **run, "model": state})

    def finish(self) -> None:
        """End the run. Raises if it was never defended, or never got anywhere."""
        progress = self._history.progress
        if self._folder:
            self._folder.release()
        if not progress.rounds:
            raise FedSafeError(
                f"The run ended with no round guarded: {self._host.name} never aggregated through "
                "the guard. Attach it before training starts, and train for at least one round."
            )
        if self.enforcing and not progress.applied:
            raise FedSafeError(
                f"All {progress.rounds} rounds were skipped, so the model is untrained. "
                f"The last one: {progress.last_skip}."
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all cross-round state to one file, atomically."""
        self.resume_point()
        write_file(path, STATE_FORMAT, STATE_VERSION, self._history.dump())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a saved state. The defenses, their options and the seed must be the same."""
        saved = read_file(path, STATE_FORMAT, STATE_VERSION)
        self._history.check(saved, path)
        self._history.restore(saved)
        self._opened, self._checkpoint = False, None

    def _read_folder(self) -> dict[str, Any] | None:
        if not self._folder:
            return None
        loaded = self._history.progress.rounds
        if saved := self._folder.inspect(goes_on=self.config.resume or loaded > 0):
            path = self._folder.state_file
            self._history.check(saved, path)
            require_same(saved["setup"], self._setup, path)
            if loaded:
                require_same(saved["progress"], {"rounds": loaded}, path)
        return saved

    def _layout(self, global_state: State) -> Layout:
        return layout_of(global_state, self.config.include, self.config.exclude)

    def _next_round(self, layout: Layout, ask: AskClients | None) -> dict[BoundPlugin, Round]:
        number = self.rounds + 1
        rounds = {plugin: plugin.view(number, layout, self.config, ask) for plugin in self._plugins}
        if self._checkpoint and not is_among(layout, self._landmarks):
            raise ConfigError(
                f"This is not the model that the run in {self.config.output_dir} had reached. "
                "Start from guard.initial_state(state), or afresh in another output_dir."
            )
        if not self._started:
            show_log()
            self.attach(self._host)
            if number == 1:
                check_patterns(layout, self.config.include, self.config.exclude)
            for plugin, round in rounds.items():
                plugin.call("start_run", round=round, host=self._host)
            self._started = True
        return rounds
