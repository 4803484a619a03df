"""`output_dir`: one server's log and saved state, which a crash can't set at odds.

A round is first added to the log. Then the state is replaced atomically, noting the log's length.
A resume cuts the log back to that length, so the round that was under way is redone, once.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from weakref import WeakValueDictionary

from filelock import BaseFileLock, FileLock, Timeout

from fedsafe_hooks import ConfigError, FedSafeError, Values
from fedsafe_plugins.audit.log import LOG_NAME
from fedsafe_plugins.storage.atomic import SCRATCH_PREFIX
from fedsafe_plugins.storage.codec import read_file, write_file

STATE_NAME = "state.safetensors"
STATE_FORMAT = "guard state"
STATE_VERSION = 1

# Within a process, such as a notebook's, a newer guard takes over, and `append` stops the older.
_locks: WeakValueDictionary[Path, BaseFileLock] = WeakValueDictionary()


class RunFolder:
    """The folder of one run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.state_file = path / STATE_NAME
        self._log = path / LOG_NAME
        self._log_bytes = 0
        self._lock: BaseFileLock | None = None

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
            if not self.state_file.exists():
                if self._has_a_second_round():
                    raise ConfigError(
                        f"{self._path} has a log but no {STATE_NAME}, so the run can't go on. "
                        "Put that file back, or change output_dir."
                    )
                return None
            saved = read_file(self.state_file, STATE_FORMAT, STATE_VERSION)
            if self._log.exists() and self._size() < saved.get("log_bytes", 0):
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

    def roll_back_to(self, saved: Values | None) -> None:
        """Remove what a crash left after the last saved state."""
        self._log_bytes = min(self._size(), saved["log_bytes"]) if saved else 0
        with self._explained():
            if self._size() > self._log_bytes:
                os.truncate(self._log, self._log_bytes)
            for scratch in self._path.glob(f"{SCRATCH_PREFIX}*"):
                shutil.rmtree(scratch)

    def append(self, record: Values) -> None:
        """Add a round to the log."""
        self.hold()
        if self._size() not in (0, self._log_bytes):
            raise FedSafeError(
                f"Something else has written to {self._log} during this run. "
                "Give each server its own output_dir."
            )
        with self._explained(), self._log.open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
            self._log_bytes = file.tell()

    def save(self, values: Values) -> None:
        """Replace the state."""
        values = {**values, "log_bytes": self._log_bytes}
        write_file(self.state_file, STATE_FORMAT, STATE_VERSION, values)

    def _size(self) -> int:
        return self._log.stat().st_size if self._log.exists() else 0

    def _has_a_second_round(self) -> bool:
        if not self._size():
            return False
        with self._log.open("rb") as file:
            return bool(file.readline() and file.read(1))

    def _take_lock(self) -> BaseFileLock:
        """The system frees it when the process dies, and filelock when nothing refers to it."""
        path = self._path.resolve() / ".lock"
        if (lock := _locks.get(path)) is None:
            lock = FileLock(path, thread_local=False)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise ConfigError(
                    f"Another server is using {self._path}. Stop it, or change output_dir."
                ) from None
            _locks[path] = lock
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
