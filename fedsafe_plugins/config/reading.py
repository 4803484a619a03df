"""Building a config from a name, a list, a mapping or a file."""

import os
import pkgutil
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any, TypeVar, get_args

from fedsafe_hooks import ConfigError, FedSafeError, Options, Plugin, PluginError
from fedsafe_plugins.audit.observers import Callback
from fedsafe_plugins.config.files import parse_file, parse_text, unique_keys
from fedsafe_plugins.config.model import Config, Overrides, ServerSetting
from fedsafe_plugins.loading.entry_points import GROUP, OBSERVERS, load_class, name_of

ConfigSource = str | os.PathLike[str] | Plugin | Sequence[Any] | Mapping[str, Any] | None
OptionsT = TypeVar("OptionsT", bound=Options)

# By name, since the lab builds on the guard and is loaded only for a drill.
DRILL = "fedsafe_plugins.lab.drill:Drill"


def read_config(source: ConfigSource, folder: Path = Path()) -> Config:
    """Validate a config, raising once with a line for each problem.

    Paths inside a file are relative to that file, and others to `folder`.
    """
    if isinstance(source, str) and source.lstrip().startswith(("{", "[")):
        source = parse_text(source)
    if not (isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source))):
        return _build_config({} if source is None else source, folder.absolute(), None)
    path = folder / Path(source).expanduser()
    try:
        return _build_config(parse_file(path), path.absolute().parent, path.absolute())
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error


def read_overrides(path: Path) -> tuple[Overrides, dict[str, Any]]:
    """The block list, the trust list and the names of a config file, and the rest as written."""
    settings = _settings(parse_file(path))
    # A misspelt `block` must not pass for an empty one.
    others = Config.model_fields.keys() - Overrides.model_fields.keys()
    rest = {key: settings.pop(key) for key in others & settings.keys()}
    return Overrides(**settings), rest


def _build_config(content: object, folder: Path, file: Path | None) -> Config:
    settings, problems = _settings(content), list[str]()
    if "source" in settings:
        problems.append("'source' is not a setting. Remove it.")
    built: dict[str, Any] = {
        "defenses": _build_plugins(GROUP, settings.get("defenses", "auto"), folder, problems),
        "observers": _build_plugins(OBSERVERS, settings.get("observers") or [], folder, problems),
        "drill": None,
        "source": file,
    }
    if (drill := settings.get("drill")) is not None:
        with _collecting(problems, "drill: "):
            options = drill if isinstance(drill, Mapping) else {"attack": drill}
            built["drill"] = _build(pkgutil.resolve_name(DRILL), _by_option_name(options), folder)
    if isinstance(server := settings.get("server"), Mapping):
        built["server"] = None
        with _collecting(problems, "server: "):
            built["server"] = ServerSetting(**_by_option_name(server))
    with _collecting(problems):
        config = _build(Config, settings | built, folder)
    if problems:
        raise ConfigError("\n".join(problems))
    return config


@contextmanager
def _collecting(problems: list[str], prefix: str = "") -> Iterator[None]:
    try:
        yield
    except PluginError:
        raise
    except FedSafeError as error:
        problems.append(f"{prefix}{error}")


def _build_plugins(
    group: str, listed: object, folder: Path, problems: list[str]
) -> dict[str, Plugin]:
    if isinstance(listed, str):
        listed = listed.split(",")
    plugins: dict[str, Plugin] = {}
    for entry in listed if isinstance(listed, Sequence) else [listed]:
        with _collecting(problems):
            if group == OBSERVERS and callable(entry):
                entry = Callback(function=entry)
            name, plugin = _build_plugin(group, entry, folder)
            if name in plugins:
                raise ConfigError(f"{name!r} is listed twice. List it once.")
            plugins[name] = plugin
    return plugins


def _build_plugin(group: str, entry: object, folder: Path) -> tuple[str, Plugin]:
    if isinstance(entry, Plugin):
        return name_of(type(entry)), entry
    options = _by_option_name(entry) if isinstance(entry, Mapping) else {"name": entry}
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise ConfigError(
            f"{reprlib.repr(entry)} is not a defense. Write a name, a mapping such as "
            "{name: trimmed-mean, trim: 0.2}, or an instance of a Plugin subclass."
        )
    name = name.strip().lower().replace("_", "-")
    plugin = load_class(group, name, Plugin)
    try:
        return name, _build(plugin, options, folder)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _build(kind: type[OptionsT], options: dict[str, Any], folder: Path) -> OptionsT:
    for option, field in kind.model_fields.items():
        types = get_args(field.annotation) or (field.annotation,)
        words = [word for each in types for word in (get_args(each) or (each,))]
        if isinstance(value := options.get(option), str) and value.strip().lower() in words:
            options[option] = value.strip().lower()  # one of a Literal's words
        # A folder may be named by a date or a number. A float's spelling is already lost.
        if Path in types and isinstance(value, float):
            raise ConfigError(f"{option} = {value} is read as a number. Put it in quotes.")
        if Path in types and (isinstance(value, str | Path | date) or type(value) is int):
            path = folder / Path(str(value)).expanduser()
            # An option that also takes text, such as a hub name, is a path only if there is one.
            if str not in types or path.exists():
                options[option] = path
    return kind(**options)


def _settings(content: object) -> dict[str, Any]:
    return _by_option_name(content if isinstance(content, Mapping) else {"defenses": content})


def _by_option_name(settings: Mapping[Any, Any]) -> dict[str, Any]:
    return unique_keys([(setting_name(key), value) for key, value in settings.items()])


def setting_name(key: object) -> str:
    """A key as the guard reads it."""
    return str(key).strip().lower().replace("-", "_")


def _is_path(text: str) -> bool:
    return "." in text or "/" in text
