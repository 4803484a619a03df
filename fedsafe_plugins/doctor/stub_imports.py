"""Reading a config that names the operator's functions, without running the operator's code."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from fedsafe_plugins import ConfigError, ConfigSource, Guard
from fedsafe_plugins.config.files import parse_file
from fedsafe_plugins.doctor.source_code import defined_names

_REFERENCE = re.compile(r"'([A-Za-z_][\w.]*)[:.]\w+'")


def read_guard(source: ConfigSource, folder: Path) -> Guard:
    """Build a guard that will judge no round. `folder` is where the operator's code lies."""
    with stubbed_imports(source, folder):
        return Guard.from_config(source)


@contextmanager
def stubbed_imports(source: object, folder: Path) -> Iterator[None]:
    """For each `module:name` in a config, offer a module that has the real one's names only."""
    if isinstance(source, str | Path):
        with suppress(ConfigError):  # Building the guard will tell of it.
            source = parse_file(Path(source).expanduser())
    modules = {}
    for reference in _REFERENCE.findall(_texts(source)):
        parts = reference.split(".")
        for name in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
            if name not in sys.modules and (names := defined_names(folder, name)) is not None:
                modules[name] = ModuleType(name)
                vars(modules[name]).update({each: _never for each in names if each[:2] != "__"})
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]


def _texts(settings: object, depth: int = 3) -> str:
    """The texts in a config, down to its plugins' options. YAML's aliases may go on for ever."""
    if isinstance(settings, dict | list) and depth:
        values = settings.values() if isinstance(settings, dict) else settings
        return " ".join(_texts(value, depth - 1) for value in {id(x): x for x in values}.values())
    return repr(settings) if isinstance(settings, str) else ""


def _never(*args: object) -> None:
    raise ConfigError("the doctor doesn't run the app's code, so this can't be checked.")
