"""What every client gets of an app, its bundle and its run config, and what must not be in them."""

import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedsafe_plugins import Config, ConfigError, parse_file, private_files, private_settings

CONFIG_KEY = "fedsafe"


def check_bundle(config: Config, grid: Any, simulated: bool = False, context: Any = None) -> None:
    """Refuse to run from an installed app that holds the output, or would give secrets away.

    A node fetches the bundle with its first message, so this must come before any.
    """
    run = getattr(grid, "run", None)
    # Flower runs an app from a copy in apps/PUBLISHER.NAME.VERSION.HASH, which it puts on the path.
    copies = [Path(x) for x in sys.path if re.search(r"\bapps[/\\][^/\\]+\.[0-9a-f]{8}$", x)]
    if not copies and getattr(run, "fab_hash", None) and not simulated:
        raise ConfigError(
            "In this version of Flower the guard can't find the app's bundle, so it can't tell "
            "what clients get. Install a tested version of Flower, or upgrade fedsafe-plugins."
        )
    problems = [problem for folder in copies[:1] for problem in output_problems(config, folder)]
    if copies and not simulated:
        run_config = context.run_config if context else getattr(run, "override_config", {})
        problems += [*bundle_leaks(copies[0], config), *run_config_leaks(run_config)]
    if problems:
        raise ConfigError("\n".join(dict.fromkeys(problems)))


def output_problems(config: Config, bundle: Path) -> Iterator[str]:
    """An installed copy is a new folder after each edit, so no log or state belongs in it."""
    if config.output_dir and config.output_dir.resolve().is_relative_to(bundle.resolve()):
        yield (
            "output_dir lies in Flower's installed copy of the app, which changes with every "
            "edit. Make it an absolute path on the server."
        )


def bundle_leaks(bundle: Path, config: Config | None) -> dict[str, str | None]:
    """Each leak's message, with the file to leave out of the bundle if that is the cure."""
    project: Any = parse_file(bundle / "pyproject.toml")
    leaks = dict.fromkeys(run_config_leaks(project["tool"]["flwr"]["app"].get("config", {})))
    for path, what in private_files(bundle, config):
        name = path.relative_to(bundle).as_posix()
        if path.suffix == ".py":
            advice = "Move it to a file on the server, and pass that file's absolute path."
            leaks[f"{name} sets {what} in code, and every client gets the code. {advice}"] = None
        else:
            advice = (
                "Move it out of the app's folder, or let `fedsafe init APP` list it in .gitignore."
            )
            leaks[f"{name} holds {what}, and every client gets the app's bundle. {advice}"] = name
    return leaks


def run_config_leaks(run_config: Mapping[str, Any]) -> Iterator[str]:
    """Search a run config."""
    if private := private_settings(guard_table(run_config)):
        yield (
            f"The run config sets the guard's {private}, and every client gets the run config. "
            f"Move the config to a file on the server, and set {CONFIG_KEY} to its absolute path."
        )


def guard_table(run_config: Mapping[str, Any]) -> dict[str, Any]:
    """The guard's settings, if the run config holds a table. Flower flattens it to dotted keys."""
    tables: dict[str, Any] = {}
    for key, value in run_config.items():
        *path, last = key.split(".")
        table = tables
        for name in path if path[:1] == [CONFIG_KEY] else ():
            table = table.setdefault(name, {})
        if path or isinstance(value, Mapping):
            table[last] = value
    return tables.get(CONFIG_KEY, {})
