"""The guard's settings, from a name, a list, a mapping or a file."""

import json
import os
import reprlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import yaml
from pydantic import Field

from fedsafe_hooks import ConfigError, Options, Plugin
from fedsafe_plugins.discovery import load_plugin, name_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ConfigSource = str | os.PathLike[str] | Plugin | Sequence[Any] | Mapping[str, Any] | None
OptionsT = TypeVar("OptionsT", bound=Options)

MAX_CONFIG_BYTES = 1 << 20


class Config(Options):
    """Validated settings. `defenses` holds the built plugins by name, in the order listed."""

    defenses: dict[str, Plugin]
    mode: Literal["enforce", "monitor"] = "enforce"
    output_dir: Path | None = None
    resume: bool = False
    seed: int = 0
    max_examples_ratio: float | None = Field(default=3.0, ge=1)


def read_config(source: ConfigSource) -> Config:
    """Validate a config. Paths inside a file are relative to that file."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _names_a_file(source)):
        path = Path(source).expanduser()
        try:
            return _build_config(parse_file(path), path.absolute().parent)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from error
    return _build_config({} if source is None else source, Path.cwd())


def _build_config(source: object, folder: Path) -> Config:
    settings = _by_option_name(source if isinstance(source, Mapping) else {"defenses": source})
    settings["defenses"] = _build_plugins(settings.get("defenses", "auto"), folder)
    config = _build(Config, settings, folder)
    if config.resume:
        raise ConfigError("'resume: true' is not supported. Use Guard.save and Guard.load.")
    return config


def _build_plugins(listed: object, folder: Path) -> dict[str, Plugin]:
    if isinstance(listed, str):
        listed = listed.split(",")
    plugins: dict[str, Plugin] = {}
    for entry in listed if isinstance(listed, Sequence) else [listed]:
        name, plugin = _build_plugin(entry, folder)
        if name in plugins:
            raise ConfigError(f"{name!r} is listed twice. List it once.")
        plugins[name] = plugin
    return plugins


def _build_plugin(entry: object, folder: Path) -> tuple[str, Plugin]:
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
    plugin = load_plugin(name)
    try:
        return name, _build(plugin, options, folder)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _build(kind: type[OptionsT], options: dict[str, Any], folder: Path) -> OptionsT:
    for option, field in kind.model_fields.items():
        types = get_args(field.annotation) or (field.annotation,)
        if Path in types and isinstance(value := options.get(option), str | Path):
            path = folder / Path(value).expanduser()
            # An option that also takes text, such as a hub name, is a path only if there is one.
            if str not in types or path.exists():
                options[option] = path
    return kind(**options)


def _by_option_name(settings: Mapping[Any, Any]) -> dict[str, Any]:
    return _unique([(str(key).lower().replace("-", "_"), value) for key, value in settings.items()])


def _unique(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    """Parsers keep the last of two equal keys, which would drop a defense without a word."""
    settings = {}
    for key, value in pairs:
        if key in settings:
            raise ConfigError(f"{reprlib.repr(key)} is set twice. Keep one.")
        settings[key] = value
    return settings


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(key.value, None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _names_a_file(text: str) -> bool:
    return "." in text or "/" in text


def parse_file(path: Path) -> object:
    """Read a YAML, TOML or JSON file of settings."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(f"A config may hold at most {MAX_CONFIG_BYTES:,} bytes.")
        text = path.read_text(encoding="utf-8-sig")
        match path.suffix.lower():
            case ".yaml" | ".yml":
                content = yaml.load(text, _UniqueKeyLoader)
            case ".toml":
                content = tomllib.loads(text) or None
            case ".json":
                content = json.loads(text.strip() or "null", object_pairs_hook=_unique)
            case _:
                raise ConfigError("A config file must end in .yaml, .yml, .toml or .json.")
    except OSError as error:
        raise ConfigError(f"Can't read the config: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError("The config is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"The config doesn't parse: {error}") from error
    if content is None:
        raise ConfigError("The config is empty. Write your settings into it.")
    return content
