"""Runs at the start of every interpreter under `fedsafe run`, and waits for a toolkit's import.

It needs only the standard library: a script may also start interpreters of other environments.
"""

import json
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _Finder:
    """Lets the usual finders find a toolkit, and slips a `_Loader` in."""

    def __init__(self, launchers: "dict[str, str]", config: "str | None") -> None:
        self._launchers = launchers
        self._config = config

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # Taken out for the search, which comes past this finder again.
        launcher = self._launchers.pop(name, None)
        if launcher is None:
            return None
        try:
            spec: Any = find_spec(name)
        finally:
            self._launchers[name] = launcher
        if spec is None or spec.loader is None:
            return None
        spec.loader = _Loader(spec.loader, lambda: self._launch(name))
        return spec

    def _launch(self, name: str) -> None:
        pkgutil.resolve_name(self._launchers[name])(self._config)
        del self._launchers[name]


class _Loader:
    """Launches once the module has run, and before its importer can take names from it."""

    def __init__(self, loader: Any, launch: Any) -> None:
        self._loader = loader
        self._launch = launch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._launch()


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first module of this name, so run the one that this one hides."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        if find_spec(__name__):
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if "FEDSAFE_LAUNCH" in os.environ:
    sys.meta_path.insert(0, _Finder(**json.loads(os.environ["FEDSAFE_LAUNCH"])))
_run_hidden_sitecustomize()
