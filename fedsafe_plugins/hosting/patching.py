"""An adapter's hold on a toolkit: patches that can be undone, and the check at the end."""

from __future__ import annotations

import atexit
import functools
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest import mock

from fedsafe_hooks import ConfigError, FedSafeError
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.hosting.launcher.reports import is_launched, report
from fedsafe_plugins.hosting.session import Session

_installed: set[str] = set()


class Installation:
    """What an adapter's `install` returns.

    The run is checked when a `with` block around it ends, or else when the process does:
    one that was never guarded is an error.
    """

    def __init__(self, toolkit: str) -> None:
        if toolkit in _installed:
            raise ConfigError(
                f"A guard is already installed in {toolkit}. Use either `fedsafe run` or "
                "install(), and uninstall one guard before installing the next."
            )
        self.toolkit = toolkit
        self.guard: Guard | None = None
        self._finish: Callable[[], None] | None = None
        self._is_client = False
        self._pid = os.getpid()
        self._undo = ExitStack()
        _installed.add(toolkit)
        self._undo.callback(_installed.remove, toolkit)
        atexit.register(self._finish_at_exit)
        self._undo.callback(atexit.unregister, self._finish_at_exit)

    def replace(self, owner: object, name: str, value: object) -> None:
        """Set an existing attribute of a module, class or instance, until `uninstall`."""
        self._require(owner, name)
        self._undo.enter_context(mock.patch.object(owner, name, value))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of a function or method to `wrapper(original, *args, **kwargs)`."""
        original = self._require(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.replace(owner, name, wrapped)

    def wrap_function(self, module: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Like `wrap`, for a function that scripts import by name and call in any way.

        It is called as `wrapper(original, call)`, with each argument an attribute of `call`.
        """

        def by_name(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(original).bind(*args, **kwargs)
            bound.apply_defaults()
            return wrapper(original, SimpleNamespace(**bound.arguments))

        original = self._require(module, name)
        self.wrap(module, name, by_name)
        # A script may have imported the name already, or may take it from its submodule.
        for other in list(sys.modules.values()):
            if getattr(other, "__dict__", {}).get(name) is original:
                self.replace(other, name, getattr(module, name))

    def act_as_server(self, run: Session | Guard) -> None:
        """Say that this process aggregates, and so has to guard a round."""
        self.guard, self._finish = run if isinstance(run, Guard) else run.guard, run.finish
        self._pid = os.getpid()
        report("server")

    def act_as_client(self) -> None:
        """Say that this process only trains, and rightly guards no round."""
        self._is_client = True
        report("client")

    def uninstall(self) -> None:
        """Put the toolkit back as it was, with no check of the run. Safe to repeat."""
        self._undo.close()

    def finish(self) -> None:
        """Uninstall, and raise if the run was never defended or never got anywhere."""
        self.uninstall()
        if self._finish:
            self._finish()
        # Under `fedsafe run`, another process may have done the work: the launcher knows.
        elif not (self._is_client or is_launched()):
            raise FedSafeError(
                f"The run ended with no round guarded: {self.toolkit} never trained through the "
                "guard. Call install() before the toolkit is set up."
            )

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind:
            self.uninstall()
        else:
            self.finish()

    def _require(self, owner: object, name: str) -> Any:
        if not hasattr(owner, name):
            self.uninstall()
            raise ConfigError(
                f"{getattr(owner, '__name__', type(owner).__name__)} has no {name!r}, so this "
                f"is not a version of {self.toolkit} that can be guarded. Use a tested one."
            )
        return getattr(owner, name)

    def _finish_at_exit(self) -> None:
        # A forked child has no run of its own, and a crash has already told its story.
        if os.getpid() != self._pid or hasattr(sys, "last_value"):
            return
        try:
            self.finish()
        except FedSafeError as error:
            if is_launched():
                report("failed", str(error))
            else:
                print(f"Error: {error}", file=sys.stderr, flush=True)
                vars(sys)["_fedsafe_failure"] = _ExitCode()


class _ExitCode:
    """Sets the exit code, which an exit handler can't.

    Python clears `sys` last, so other exit handlers have run and the script's files are flushed.
    """

    def __del__(self, exit: Callable[[int], object] = os._exit) -> None:
        exit(1)
