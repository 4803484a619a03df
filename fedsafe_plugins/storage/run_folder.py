"""`output_dir`: one server's log and saved state, which a crash can't set at odds.

A round is first added to the log. Then the state is replaced atomically. A resume moves whatever
the log has beyond the saved round aside, so the round that was under way is logged once.
"""

import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from filelock import BaseFileLock, FileLock, Timeout

from fedsafe_hooks import ConfigError, FedSafeError, Values
from fedsafe_plugins.audit.log import LOG_NAME, logger
from fedsafe_plugins.storage.atomic import SCRATCH_PREFIX, write_atomically
from fedsafe_plugins.storage.codec import read_file, write_file

STATE_NAME = "state.safetensors"
STATE_FORMAT = "guard state"
STATE_VERSION = 2

_ROUND = re.compile(rb'"round":\s*(\d+)')
# Within a process, such as a notebook's, a newer guard takes over, and `append` stops the older.
_locks: WeakValueDictionary[Path, BaseFileLock] = WeakValueDictionary()


class _Position(NamedTuple):
    """Where a round's line ends in the log."""

    round: int
    offset: int | None
    """None while the line is being written."""
    later: int = 0
    """How many whole lines of later rounds follow."""


class RunFolder:
    """The folder of one run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.state_file = path / STATE_NAME
        self._log = path / LOG_NAME
        self._written = _Position(0, 0)
        self._lock: BaseFileLock | None = None

    def read_state(self) -> dict[str, Any] | None:
        """The saved state, if there is one."""
        exists = self.state_file.exists()
        return read_file(self.state_file, STATE_FORMAT, STATE_VERSION) if exists else None

    def inspect(self, goes_on: bool) -> dict[str, Any] | None:
        """Return the saved state, if there is one, refusing a folder that this run can't use."""
        with self._explained():
            parents = (self._path, *self._path.parents)
            TemporaryFile(dir=next(parent for parent in parents if parent.exists())).close()
            if (self._path / ".lock").exists():
                self._take_lock()
            if not goes_on and (self._size() or self.state_file.exists()):
                raise ConfigError(
                    f"{self._path} holds another run's log or state. Set 'resume: true' to go on "
                    "with that run, or change output_dir."
                )
            saved = self.read_state()
            found = self._find(rounds := saved["progress"]["rounds"] if saved else 0)
        if not saved and found.later > 1:
            raise ConfigError(
                f"{self._path} has a log but no {STATE_NAME}, so the run can't go on. "
                "Put that file back, or change output_dir."
            )
        if self._log.exists() and found.round < rounds and (found.round or not found.later):
            raise ConfigError(
                f"{self._log} has lost rounds since the state was saved. "
                "Put back an intact copy, or move it away to begin a new log."
            )
        return saved

    def hold(self) -> None:
        """Keep other servers out, until `release` or the end of this process."""
        with self._explained():
            self._path.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock or self._take_lock()

    def release(self) -> None:
        """Let another server in."""
        self._lock = None

    def roll_back_to(self, rounds: int) -> None:
        """Make the log end with this round. Later rounds are kept in a file of their own."""
        with self._explained():
            found = self._find(rounds)
            if self._log.exists():
                with self._log.open("r+b") as file:
                    file.seek(found.offset or 0)
                    if found.later:
                        self._keep_aside(file.read(), rounds)
                    file.truncate(found.offset)
            for scratch in self._path.glob(f"{SCRATCH_PREFIX}*"):
                shutil.rmtree(scratch)
        self._written = _Position(rounds, found.offset)

    def append(self, record: Values) -> None:
        """Add a round to the log. If this guard has already written that round, replace it."""
        self.hold()
        number = record["round"]
        with self._explained():
            found = self._written
            if found != _Position(number - 1, self._size()):
                found = self._find(number - 1)
            if found.later > (self._written.round == number):
                raise FedSafeError(
                    f"Something else has written to {self._log} during this run. "
                    "Give each server its own output_dir."
                )
            self._written = _Position(number, None)
            with self._log.open("a+b") as file:
                file.truncate(found.offset)
                file.seek(max(0, (found.offset or 0) - 1))
                # An editor may have dropped the last line's end.
                start = b"" if file.read(1) in (b"", b"\n") else b"\n"
                file.write(start + json.dumps(record).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
                self._written = _Position(number, file.tell())

    def save(self, values: Values) -> None:
        """Replace the state."""
        write_file(self.state_file, STATE_FORMAT, STATE_VERSION, values)

    def _find(self, number: int) -> _Position:
        """The last whole line up to that round. Offsets aren't saved: an editor changes them."""
        found, offset = _Position(0, 0), 0
        with suppress(FileNotFoundError), self._log.open("rb") as file:
            for line in file:
                offset += len(line)
                if (match := _ROUND.search(line)) and (line.endswith(b"\n") or _parses(line)):
                    logged = int(match[1])
                    later = found._replace(later=found.later + 1)
                    found = _Position(logged, offset) if logged <= number else later
        return found

    def _keep_aside(self, lines: bytes, rounds: int) -> None:
        names = (self._path / f"rounds.abandoned-{i}.jsonl" for i in itertools.count(1))
        write_atomically(path := next(name for name in names if not name.exists()), lines)
        logger.warning(
            "fedsafe: the saved state is of round %d, so the log's later rounds were moved to %s",
            rounds,
            path,
        )

    def _size(self) -> int:
        return self._log.stat().st_size if self._log.exists() else 0

    def _take_lock(self) -> BaseFileLock:
        """The system frees it when the process dies, and filelock when nothing refers to it."""
        path = self._path.resolve() / ".lock"
        if (lock := _locks.get(path)) is None:
            lock = _locks[path] = FileLock(path, thread_local=False)
        try:
            if not lock.is_locked:
                lock.acquire(timeout=0)
        except Timeout:
            raise ConfigError(
                f"Another server is using {self._path}. Stop it, or change output_dir."
            ) from None
        return lock

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FedSafeError(
                f"Can't write to {self._path}: {error.strerror}. Put that right or change "
                "output_dir. What is saved there is whole, and 'resume: true' goes on from it."
            ) from error


def _parses(line: bytes) -> bool:
    with suppress(ValueError):
        return bool(json.loads(line))
    return False
