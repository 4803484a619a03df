"""Replacing a file in one step."""

import os
import tempfile
from pathlib import Path

from fedsafe_hooks import FedSafeError

SCRATCH_PREFIX = ".writing-"


def write_atomically(target: Path, data: bytes) -> None:
    """Write a file so that a crash or a full disk leaves the old one whole."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=SCRATCH_PREFIX) as scratch:
            with open(Path(scratch, "new"), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, target)
    except OSError as error:
        raise FedSafeError(
            f"Can't write {target}: {error.strerror}. Fix that. Any earlier copy is intact."
        ) from error
