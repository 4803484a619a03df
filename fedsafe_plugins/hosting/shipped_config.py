"""A config that reaches the server inside an app which a toolkit ships and installs there.

The server then works in some folder of the toolkit's choosing, so no path may be relative to that.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

from fedsafe_hooks import ConfigError
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.config.reading import ConfigSource, setting_name

CONFIG_KEY = "fedsafe"
PATH_SETTINGS = ("output_dir", "start_from")


def guard_table(run_config: Mapping[str, Any]) -> dict[str, Any]:
    """The guard's settings, if a run config holds them as a table, or flattened to dotted keys."""
    table = run_config.get(CONFIG_KEY)
    settings = dict(table) if isinstance(table, Mapping) else {}
    for key, value in run_config.items():
        first, *path = key.split(".")
        if first == CONFIG_KEY and path:
            table = settings
            for name in path[:-1]:
                table = table.setdefault(name, {})
            table[path[-1]] = value
    return settings


def config_source(run_config: Mapping[str, Any], bundle: Path) -> ConfigSource:
    """The config that a run config asks for. A relative file is looked up in the app's bundle."""
    if (table := guard_table(run_config)) and CONFIG_KEY in run_config:
        raise ConfigError(f"The run config has {CONFIG_KEY} as a value and as a table. Keep one.")
    if not names_a_file(config := table or run_config.get(CONFIG_KEY)):
        refuse_relative_paths(table)
        return config
    path = Path(config).expanduser()
    if not (path.is_absolute() or (".." not in path.parts and (bundle / path).is_file())):
        raise ConfigError(
            f"{config!r} is not in the app's bundle, where a relative path is looked up. "
            f"Set {CONFIG_KEY} to the file's absolute path on the server."
        )
    return bundle / path


def names_a_file(config: object) -> TypeGuard[str]:
    """Whether a config is a file's path, and not defenses' names or a table."""
    return isinstance(config, str) and bool(Path(config).suffix)


def refuse_relative_paths(config: object) -> None:
    """Raise if a config is a relative path, or is a table that holds one."""
    paths = {"the config": config} if names_a_file(config) else {}
    if isinstance(config, Mapping):
        paths = {key: x for key, x in config.items() if setting_name(key) in PATH_SETTINGS}
    problems = [
        f"{key} = {path!r} would depend on the folder that the server was started in. "
        "Make it an absolute path on the server."
        for key, path in paths.items()
        if isinstance(path, str) and not Path(path).expanduser().is_absolute()
    ]
    if problems:
        raise ConfigError("\n".join(problems))


def refuse_output_in(bundle: Path, config: Config) -> None:
    """An installed copy is a new folder after each edit, so no log or state belongs in it."""
    if config.output_dir and config.output_dir.resolve().is_relative_to(bundle.resolve()):
        raise ConfigError(
            "output_dir lies in the installed copy of the app, which changes with every edit. "
            "Make it an absolute path on the server."
        )
