"""The report on a run's `output_dir`, for programs."""

import os
from pathlib import Path

from fedsafe_plugins.audit.report.page import save_page
from fedsafe_plugins.audit.report.reader import read_log
from fedsafe_plugins.audit.report.summary import summarise
from fedsafe_plugins.audit.report.terminal import describe


def write_page(folder: str | os.PathLike[str]) -> Path:
    """Write `report.html` in the folder, and return its path. Needs the `report` extra."""
    run = read_log(Path(folder))
    return save_page(run, summarise(run), Path(folder))


def terminal_summary(folder: str | os.PathLike[str]) -> str:
    """The run in a few lines. Print it as plain text, never as rich markup."""
    return describe(summarise(read_log(Path(folder))))
