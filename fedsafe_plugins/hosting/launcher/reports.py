"""How the processes of a run tell `fedsafe run` what they did: one small file each in a folder.

A file is written as the thing happens, since a process may end with no chance to say more.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

FOLDER_VARIABLE = "FEDSAFE_REPORTS"

NO_ROUND = (
    "The run ended with no round guarded, so whatever it trained is undefended. The script must "
    "train for a round in a supported toolkit, in a Python that has fedsafe-plugins installed, "
    "keeps PYTHONPATH and runs without -I, -E or -S."
)


def is_launched() -> bool:
    """Whether this process runs under `fedsafe run`."""
    return FOLDER_VARIABLE in os.environ


def report(event: Literal["server", "client", "guarded", "failed"], text: str = "") -> None:
    """Tell `fedsafe run`, if it is there."""
    if is_launched():
        # On another host, or after the launcher has gone, there is no folder and nobody to tell.
        with suppress(FileNotFoundError):
            Path(os.environ[FOLDER_VARIABLE], event).write_text(text, encoding="utf-8")


def problem_in(folder: Path) -> str | None:
    """Say why the run that reported to `folder` can't count as defended."""
    events = {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir()}
    if "failed" in events:
        return events["failed"]
    # Clients alone are no fault: their server has a launcher of its own.
    return None if "guarded" in events or events.keys() == {"client"} else NO_ROUND
