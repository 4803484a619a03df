"""Finding installed plugins. Installing one makes it available; only naming it turns it on."""

import re
from importlib.metadata import entry_points
from typing import TypeVar

from fedsafe_hooks import ConfigError, Plugin, PluginError
from fedsafe_hooks.errors import unknown_name

GROUP = "fedsafe.defenses"
OBSERVERS = "fedsafe.observers"
BaseT = TypeVar("BaseT")


def installed_names() -> list[str]:
    """The names that a config can list."""
    return sorted(entry_points(group=GROUP).names)


def load_plugin(name: str) -> type[Plugin]:
    """Import the plugin class that is installed under `name`, and no other."""
    return load_class(GROUP, name, Plugin)


def load_class(group: str, name: str, base: type[BaseT]) -> type[BaseT]:
    """Import the subclass of `base` that is installed under `name` in an entry point group."""
    installed = entry_points(group=group)
    found = {entry.value: entry for entry in installed.select(name=name)}
    if not found:
        kind = group.removeprefix("fedsafe.").removesuffix("s")
        raise ConfigError(unknown_name(kind, name, installed.names))
    if len(found) > 1:
        raise ConfigError(f"{' and '.join(found)} are both installed as {name!r}. Uninstall one.")
    [entry] = found.values()
    try:
        loaded = entry.load()
    except Exception as error:
        raise PluginError(f"{name}: can't import {entry.value}: {error}") from error
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise PluginError(f"{name}: {entry.value} must be a subclass of {base.__name__}.")
    return loaded


def name_of(plugin: type[Plugin]) -> str:
    """The name that a class is installed under, or else its own, as `my-defense`."""
    for entry in entry_points(group=GROUP):
        if entry.attr == plugin.__name__ and entry.load() is plugin:
            return entry.name
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", plugin.__name__).lower()
