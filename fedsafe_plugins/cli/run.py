"""`fedsafe run`: defend a script without changing it."""

import os
import signal
import sys
from contextlib import suppress

import click

from fedsafe_plugins.hosting.launcher.process import run_guarded


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--config", help="Defense names (a,b), {key: value}, or a YAML, TOML or JSON file.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(config: str | None, script: str, arguments: tuple[str, ...]) -> None:
    """Run an unchanged FedML or OpenFedLLM script under a guard.

    SCRIPT is a .py file, or a program that starts Python, such as bash or mpirun. Everything
    after it is passed on. A run in which no round was guarded ends in an error.
    """
    if config and os.path.isfile(config) and os.path.splitext(config)[1]:
        config = os.path.abspath(config)  # the script may change directory
    interpreter = [sys.executable] if script.lower().endswith(".py") else []
    try:
        code, problem = run_guarded([*interpreter, script, *arguments], config)
    except OSError as error:
        raise click.ClickException(
            f"Can't run {script!r}: {error.strerror}. Name a .py file or a program."
        ) from error
    if code < 0:
        # End as the script did, so that a shell or a scheduler sees the same.
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    if problem and not code:
        raise click.ClickException(problem)
    sys.exit(code)
