"""Files that a release wrote, which every later release must open.

Each test names the function that wrote its files. To add a release, run those tests once in an
environment that has that release installed, with WRITE_RELEASED set to its version.
"""

import json
import os
import shutil
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "released"


def written_by_release(name, scratch, write, version="0.1.0"):
    """A copy of the folder that `write(folder)` filled under that release."""
    kept = FOLDER / version / name
    if os.environ.get("WRITE_RELEASED") == version and not kept.exists():
        kept.mkdir(parents=True)
        write(kept)
        (kept / ".lock").unlink(missing_ok=True)
    return Path(shutil.copytree(kept, Path(scratch, name)))


def logged_rounds(folder):
    lines = Path(folder, "rounds.jsonl").read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, lines))
