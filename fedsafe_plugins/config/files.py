"""Reading a YAML, TOML or JSON file of settings."""

import json
import re
import reprlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from fedsafe_hooks import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_CONFIG_BYTES = 1 << 20


def parse_file(path: Path) -> object:
    """Read a YAML, TOML or JSON file of settings."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(f"A config may hold at most {MAX_CONFIG_BYTES:,} bytes.")
        text = path.read_text(encoding="utf-8-sig")
        match path.suffix.lower():
            case ".yaml" | ".yml":
                content = yaml.load(text, _Loader)
            case ".toml":
                content = tomllib.loads(text) or None
            case ".json":
                content = json.loads(text.strip() or "null", object_pairs_hook=unique_keys)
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


def parse_text(text: str) -> Any:
    """Read settings that are written out on one line, as on a command line."""
    try:
        return yaml.load(text, _Loader)
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"The config doesn't parse: {error}") from error


def unique_keys(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    """Parsers keep the last of two equal keys, which would drop a defense without a word."""
    settings = {}
    for key, value in pairs:
        if key in settings:
            raise ConfigError(f"{reprlib.repr(key)} is set twice. Keep one.")
        settings[key] = value
    return settings


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        unique_keys([(key.value, None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _integer_or_text(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    # YAML reads 010 as 8 and 12:30 as 750, which would turn one client's id into another's.
    return int(node.value) if re.fullmatch(r"0|-?[1-9]\d*", node.value) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _integer_or_text)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
