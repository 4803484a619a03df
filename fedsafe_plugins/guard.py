"""The guard: one run's defenses, history and log."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from fedsafe_hooks import (
    ClientUpdate,
    ConfigError,
    FedSafeError,
    Host,
    Memory,
    NoUpdate,
    Outcome,
    Plugin,
    Round,
    State,
    Values,
)
from fedsafe_plugins.audit.log import RoundLog
from fedsafe_plugins.binding import BoundPlugin
from fedsafe_plugins.codec import read_file, write_file
from fedsafe_plugins.config import Config, ConfigSource, read_config
from fedsafe_plugins.judging import Judgement
from fedsafe_plugins.screening import layout_of

STATE_FORMAT = "guard state"
STATE_VERSION = 1
MAX_SMALL_ROUNDS = 5


@dataclass
class _Progress:
    rounds: int = 0
    applied: int = 0
    small_in_a_row: int = 0
    last_skip: str | None = None


class Guard:
    """Judges the rounds of one run.

    `run_round` is all that a training loop needs. An adapter also calls `attach` at set-up,
    `initial_state` if it may choose the start, `instructions` before clients train, and `finish`.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._plugins = [BoundPlugin(name, plugin) for name, plugin in self.defenses.items()]
        if len(rules := self.having("aggregate")) > 1:
            raise ConfigError(f"{' and '.join(rules)} each aggregate the round. List one of them.")
        self._log = BoundPlugin("log", RoundLog(output_dir=config.output_dir))
        self._host = Host()
        self._progress = _Progress()
        self._started = False

    @classmethod
    def from_config(cls, config: ConfigSource | Guard = None) -> Guard:
        """Build a guard from a name, "a,b", a list, a mapping, or a YAML, TOML or JSON path.

        None means `auto`. A list may hold `Plugin` instances. A `Guard` is returned as it is.
        """
        return config if isinstance(config, Guard) else cls(read_config(config))

    @property
    def defenses(self) -> dict[str, Plugin]:
        """The listed plugins by name, in order."""
        return dict(self.config.defenses)

    @property
    def enforcing(self) -> bool:
        """False in monitor mode, where an adapter hands the toolkit its original replies."""
        return self.config.mode == "enforce"

    def having(self, hook: str) -> list[str]:
        """The names of the listed plugins that implement a hook."""
        return [plugin.name for plugin in self._plugins if hook in plugin.hooks]

    def attach(self, host: Host) -> None:
        """Say which toolkit runs the rounds. Raises once, with every need that it can't meet."""
        problems = []
        for plugin in self._plugins:
            name, needs = plugin.name, plugin.needs
            if host.own_rule and self.enforcing and "aggregate" in plugin.hooks:
                problems.append(
                    f"{name} is an aggregation rule, and {host.name} runs its own. "
                    "Use a plain averaging algorithm, or list only defenses that score or clip."
                )
            if self.enforcing and (host.clients_per_round or needs.clients) < needs.clients:
                problems.append(
                    f"{name} needs {needs.clients} replies a round, and {host.name} has "
                    f"{host.clients_per_round}. Sample more clients, or list another defense."
                )
            for needed, offered, what in (
                (needs.evidence, host.carries_evidence, "evidence from clients"),
                (needs.exchange, host.ask_clients, "a second exchange with clients"),
                (needs.server_model, host.model is not None, "a model on the server"),
            ):
                if needed and not offered:
                    problems.append(
                        f"{name} needs {what}, which {host.name} lacks. List another defense."
                    )
        if problems:
            raise ConfigError("\n".join(problems))
        self._host = host

    def initial_state(self, global_state: State) -> State:
        """The state to start a fresh run from: `global_state`, unless a defense objects."""
        if self.enforcing and not self._progress.rounds:
            for plugin in self._plugins:
                global_state = (
                    plugin.call("initial_state", global_state=global_state) or global_state
                )
        return global_state

    def instructions(self, global_state: State) -> dict[str, Values]:
        """What clients pass to `record_evidence` in the coming round. Often empty."""
        return {
            plugin.name: values
            for plugin, round in self._next_round(global_state).items()
            if (values := plugin.call("instruct_clients", round=round)) is not None
        }

    def run_round(self, global_state: State, replies: Iterable[ClientUpdate | NoUpdate]) -> Outcome:
        """Judge the replies to `global_state`, the state that was broadcast."""
        plugins = self._next_round(global_state)
        progress = self._progress
        judgement = Judgement(self.config, self._host, plugins, has_applied=progress.applied > 0)
        outcome = judgement.run(progress.rounds + 1, global_state, list(replies))
        progress.rounds += 1
        progress.applied += outcome.skip_reason is None
        progress.small_in_a_row = progress.small_in_a_row + 1 if judgement.too_small else 0
        progress.last_skip = outcome.skip_reason
        for plugin, round in plugins.items():
            plugin.call("post_round", round=round, outcome=outcome)
        if self.enforcing and progress.small_in_a_row >= MAX_SMALL_ROUNDS:
            raise FedSafeError(
                f"{progress.small_in_a_row} rounds in a row were too small: {outcome.skip_reason}. "
                "Sample more clients a round, or list a defense that needs fewer."
            )
        return outcome

    def finish(self) -> None:
        """End the run. Raises if it was never defended, or never got anywhere."""
        if not self._progress.rounds:
            raise FedSafeError(
                f"The run ended with no round guarded: {self._host.name} never aggregated through "
                "the guard. Attach it before training starts, and train for at least one round."
            )
        if self.enforcing and not self._progress.applied:
            raise FedSafeError(
                f"All {self._progress.rounds} rounds were skipped, so the model is untrained. "
                f"The last one: {self._progress.last_skip}."
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all cross-round state to one file, atomically."""
        memories = {plugin.name: vars(plugin.memory) for plugin in self._plugins}
        values = {"progress": asdict(self._progress), "memories": memories}
        write_file(path, STATE_FORMAT, STATE_VERSION, values)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a saved state. The same defenses must be listed."""
        saved = read_file(path, STATE_FORMAT, STATE_VERSION)
        if list(saved["memories"]) != list(self.defenses):
            raise ConfigError(
                f"{path} holds the history of {list(saved['memories'])}, and this guard lists "
                f"{list(self.defenses)}. List the same defenses, or start afresh."
            )
        self._progress = _Progress(**saved["progress"])
        for plugin in self._plugins:
            memory = saved["memories"][plugin.name]
            plugin.memory = Memory(memory["run"], defaultdict(dict, memory["clients"]))

    def _next_round(self, global_state: State) -> dict[BoundPlugin, Round]:
        number = self._progress.rounds + 1
        plugins = {
            plugin: plugin.view(number, global_state, self.config.seed, self._host)
            for plugin in (self._log, *self._plugins)
        }
        if not self._started:
            self.attach(self._host)
            layout_of(global_state)
            for plugin, round in plugins.items():
                plugin.call("start_run", round=round, host=self._host)
            self._started = True
        return plugins
