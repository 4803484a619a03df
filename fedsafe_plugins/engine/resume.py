"""Saving a run, and telling whether a saved one can go on under this config and this model."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError, Layout, State, Values
from fedsafe_plugins.audit.log import logger, show_log
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.engine.history import History
from fedsafe_plugins.engine.monitoring import tolerated
from fedsafe_plugins.engine.tensor_filter import layout_of
from fedsafe_plugins.models.state import cast_like
from fedsafe_plugins.storage.codec import read_file, write_file
from fedsafe_plugins.storage.run_folder import STATE_FORMAT, STATE_VERSION, RunFolder

FINGERPRINT_VALUES = 16
FIXED = ("seed", "include", "exclude")
MAY_CHANGE = ("mode", "max_examples_ratio", "max_clients")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Where a resumed run stands."""

    rounds: int
    """How many rounds are done."""
    state: State = field(repr=False)
    server: Values = field(repr=False)
    """The state of the server's optimiser, as it was committed."""


class SavedRun:
    """The run in `output_dir`. Without one, nothing is saved and there is never a checkpoint."""

    def __init__(self, config: Config) -> None:
        self.is_open = False
        self.checkpoint: Checkpoint | None = None
        """The saved round, until the next one is logged."""
        self._config = config
        self._folder = RunFolder(config.output_dir) if config.output_dir else None
        self._goes_on = config.resume
        self.writes = True
        self.notes: list[str] = []
        """How the config differs from the saved one, for the next round's record."""
        self._news: list[tuple[int, str]] = []
        self._loaded: History | None = None
        self._setup: Values = {}
        self._fingerprints: list[Tensor] = []
        """Of the model that was last broadcast, and of the one that was saved."""

    @property
    def state_file(self) -> Path | None:
        """Where the state is saved."""
        return self._folder.state_file if self._folder else None

    def unread_rounds(self) -> int:
        """How many rounds a resume will find done. This only reads."""
        saved = self._folder and self._goes_on and not self.is_open and self._folder.read_state()
        return saved["progress"]["rounds"] if saved else 0

    def go_on_from(self, history: History) -> None:
        """Take a history from another file. The folder must be empty, or stand at that round."""
        self._loaded, self.is_open, self.checkpoint = history, False, None
        self._goes_on |= history.progress.rounds > 0

    def read(self) -> dict[str, Any] | None:
        """What is saved, if anything. Refuses a run that this one can't go on with."""
        if not (self._folder and (self.writes or self._goes_on)):
            return None
        if (
            saved := self._folder.inspect(self._goes_on)
            if self.writes
            else self._folder.read_state()
        ):
            self.notes = _compare(saved["settings"], _settings(self._config), self.state_file)
            _require_same(saved["setup"], self._setup, self.state_file)
            if self._loaded:
                now = {"rounds": self._loaded.progress.rounds}
                _require_same(saved["progress"], now, self.state_file)
        return saved or None

    def open(self, setup: Values | None) -> History | None:
        """Take the folder, and return the history to go on from. None if the guard has it."""
        if not self._folder or (self.checkpoint and not setup):
            return None
        show_log()
        self._setup = self._setup or setup or {}
        if self.writes:
            self._folder.hold()
        saved = self.read()
        rounds = saved["progress"]["rounds"] if saved else 0
        if self.writes:
            self._folder.roll_back_to(rounds)
        if not self.is_open:
            self._news = [(logging.WARNING, note) for note in self.notes]
        history = self._loaded or History()
        if saved and not self._loaded:
            history, self._fingerprints = History.restore(saved), saved["landmarks"]
            self.checkpoint = Checkpoint(rounds, saved["model"], saved["server"])
            self._news.append((logging.INFO, f"going on after round {rounds}"))
        elif self._config.resume and not (saved or self.is_open):
            self._news.append((logging.INFO, f"nothing to resume in {self._config.output_dir} yet"))
        self.is_open, self._goes_on = True, self._goes_on or self.writes
        return history

    def announce(self) -> None:
        """Log what `open` found. It waits for this call, so that the blind spots can come first."""
        news, self._news = self._news, []
        for level, line in dict.fromkeys(news):
            logger.log(level, "fedsafe: %s", line)

    def holds(self, layout: Layout) -> bool:
        """Whether this is the model that was last saved."""
        return _is_among(layout, self._fingerprints[1:])

    def require_reached(self, layout: Layout) -> None:
        """Refuse to attach a resumed history to another model."""
        if self.checkpoint and not _is_among(layout, self._fingerprints):
            raise ConfigError(
                f"This is not the model that the run in {self._config.output_dir} had reached. "
                "Start from guard.initial_state(state), or afresh in another output_dir."
            )

    def log(self, record: Values, broadcast: Layout | None = None) -> None:
        """Add a round to the log, or correct the last one."""
        self.checkpoint, self.notes = None, []
        if self._folder and self.writes:
            with tolerated(self._config):
                self._folder.append(record)
            self._fingerprints = [_fingerprint(broadcast)] if broadcast else self._fingerprints

    def save(self, history: History, server: Values) -> None:
        """Save the run as it stands after the last logged round."""
        if self._folder and self.writes and self._fingerprints and history.model is not None:
            self._fingerprints[1:] = [
                _fingerprint(layout := layout_of(history.model, self._config))
            ]
            run = {"setup": self._setup, "landmarks": self._fingerprints, "server": server}
            self._loaded = None
            with tolerated(self._config):
                model = layout.global_state
                self._folder.save({**_dump(self._config, history), **run, "model": model})

    def release(self) -> None:
        """Let another server in."""
        if self._folder:
            self._folder.release()


def save_history(path: str | os.PathLike[str], config: Config, history: History) -> None:
    """Write the history alone to one file."""
    write_file(path, STATE_FORMAT, STATE_VERSION, _dump(config, history))


def load_history(path: str | os.PathLike[str], config: Config) -> History:
    """Read a history, refusing one that other settings made."""
    saved = read_file(path, STATE_FORMAT, STATE_VERSION)
    for note in _compare(saved["settings"], _settings(config), path):
        logger.warning("fedsafe: %s", note)
    return History.restore(saved)


def fitted(saved: State, layout: Layout, source: object) -> dict[str, Tensor]:
    """`saved` in the order, dtypes and devices of the run's own model, which it must match."""
    model = layout.global_state
    for key in (*layout.keys, *saved):
        if key not in saved or key not in model or saved[key].shape != model[key].shape:
            raise ConfigError(
                f"{source} holds another model: it differs from this run's at {key!r}. "
                "Build the model as it was, or start afresh."
            )
    return cast_like(saved, model, copy=True)


def _fingerprint(layout: Layout) -> Tensor:
    """A few values of each judged tensor: enough to tell one run's model from another's."""
    pieces = layout.pieces(layout.global_state)
    samples = [x[:: len(x) // FINGERPRINT_VALUES + 1].cpu().double() for x in pieces]
    return torch.cat(samples).nan_to_num()


def _is_among(layout: Layout, fingerprints: list[Tensor]) -> bool:
    own = _fingerprint(layout)
    return any(own.shape == each.shape and own.allclose(each, 1e-4, 1e-6) for each in fingerprints)


def _dump(config: Config, history: History) -> dict[str, Any]:
    return {"settings": _settings(config), **history.dump()}


def _settings(config: Config) -> dict[str, object]:
    options = {
        f"{name}.{option}": _comparable(getattr(plugin, option))
        for name, plugin in config.defenses.items()
        for option in type(plugin).model_fields
    }
    return {
        "defenses": list(config.defenses),
        **options,
        **{key: _comparable(getattr(config, key)) for key in (*FIXED, *MAY_CHANGE)},
        "clients_send": config.clients_send or "weights",
        "drill": config.drill is not None,
    }


def _compare(saved: Mapping[str, Any], now: Mapping[str, Any], path: object) -> list[str]:
    """Name the changes that leave the saved history valid, and refuse any other."""
    free = [*MAY_CHANGE, *["defenses"] * (set(saved["defenses"]) <= set(now["defenses"]))]
    _require_same(saved, {key: value for key, value in now.items() if key not in free}, path)
    changed = (key for key in free if saved.get(key, now[key]) != now[key])
    return [f"the run goes on with {key} = {now[key]!r}, and had {saved[key]!r}" for key in changed]


def _require_same(saved: Mapping[str, object], now: Mapping[str, object], path: object) -> None:
    """Refuse to go on under settings that differ. One that only a later release has is let be."""
    for key in now:
        if saved.get(key, now[key]) != now[key]:
            raise ConfigError(
                f"{path} was saved with {key} = {saved[key]!r}, and this run has {now[key]!r}. "
                "Go on with the saved setting, or begin a new history in another output_dir, with "
                "start_from set to that file."
            )


def _comparable(value: object) -> object:
    """A setting as it is saved. A file may move, and an object may be built anew."""
    if isinstance(value, Path):
        return value.name
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    return value if isinstance(value, str | int | float | None) else "an object"
