"""Running a command so that every interpreter under it attaches a guard when it meets a toolkit."""

import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from tempfile import TemporaryDirectory

from fedsafe_plugins.hosting.launcher.reports import FOLDER_VARIABLE, problem_in

GROUP = "fedsafe.launchers"
STARTUP = Path(__file__).with_name("startup")
FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
PR_SET_PDEATHSIG = 1


def run_guarded(command: Sequence[str], config: str | None) -> tuple[int, str | None]:
    """Return the command's exit code (minus the signal that killed it), and the run's problem."""
    launchers = {entry.name: entry.value for entry in entry_points(group=GROUP)}
    python_path = filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])
    with TemporaryDirectory(prefix="fedsafe-run-") as folder:
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(python_path),
            "FEDSAFE_LAUNCH": json.dumps({"launchers": launchers, "config": config}),
            FOLDER_VARIABLE: folder,
        }
        child = subprocess.Popen(
            command,
            env=environment,
            close_fds=False,  # an MPI rank inherits its line to mpirun
            preexec_fn=_die_with_parent if sys.platform == "linux" else None,
        )

        def forward(number: int, frame: object) -> None:
            if not _sent_by_terminal(number):
                child.send_signal(number)

        for number in signal.Signals:
            if number.name in FORWARDED and signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, forward)
        return child.wait(), problem_in(Path(folder))


def _die_with_parent() -> None:
    """SIGKILL can't be forwarded, and would leave the training running unseen."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _sent_by_terminal(number: int) -> bool:
    """Ctrl-C reaches the child by itself, and a second one would cut its clean-up short."""
    if number != signal.SIGINT:
        return False
    if sys.platform == "win32":
        return True
    with suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
