"""Replacing a file in one step."""

import os
import sys
import tempfile
import time
from pathlib import Path

from fedsafe_hooks import FedSafeError

SCRATCH_PREFIX = ".writing-"
# Windows can't replace a file that is open elsewhere, as in a report or a virus scanner.
_SECONDS_BETWEEN_TRIES = (0.01, 0.05, 0.2, 0.5, 1, 1, 2, 5)


def write_atomically(target: Path, data: bytes) -> None:
    """Write a file so that a crash or a full disk leaves the old one whole."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=SCRATCH_PREFIX) as scratch:
            with open(Path(scratch, "new"), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            _replace(file.name, target)
    except OSError as error:
        raise FedSafeError(
            f"Can't write {target}: {error.strerror}. Fix that. Any earlier copy is intact."
        ) from error


def _replace(source: str, target: Path) -> None:
    for seconds in _SECONDS_BETWEEN_TRIES if sys.platform == "win32" else ():
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(seconds)
    return os.replace(source, target)
