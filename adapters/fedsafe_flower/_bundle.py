"""What every client gets of an app, its bundle and its run config, and what must not be in them."""

import ast
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.common.config import flatten_dict, unflatten_dict
from flwr.common.constant import APP_DIR, FAB_CONFIG_FILE, FAB_MAX_SIZE
from flwr.server.run_serverapp import run

from fedsafe_flower._seams import is_simulation
from fedsafe_plugins import Config, ConfigError, Plugin, parse_file, setting_name

CONFIG_KEY = "fedsafe"
PRIVATE_SETTINGS = ("block", "trust", "names", "seed")
# Shorter lines, such as brackets and field names, are in files that have nothing else in common.
TELLING_LINE = 32

_MENTIONS_PRIVATE = re.compile("|".join(PRIVATE_SETTINGS).encode(), re.IGNORECASE)
# Keys that only a round's record, or the summary of a run, has.
_VERDICT_KEYS = ((b'"verdicts":', b'"skip_reason":'), (b'"last_flagged_reasons":',))


@dataclass(frozen=True)
class Leak:
    """Something private that clients would get. `file` is set if leaving that out is the cure."""

    message: str
    file: str | None = None


def check_bundle(config: Config) -> None:
    """Refuse to run from an installed app that holds the output, or would give secrets away.

    A node fetches the bundle with its first message, so this must come before any.
    """
    problems: list[str] = []
    for server in _running_servers():
        folder = Path(server["server_app_dir"])
        if folder.parent.name != APP_DIR or not re.search(r"\.[0-9a-f]{8}$", folder.name):
            continue  # It runs from its source, as a simulation may, and there is no bundle.
        problems += output_problems(config, folder)
        if not is_simulation(server["grid"]):
            leaks = *bundle_leaks(folder, config), *run_config_leaks(server["context"].run_config)
            problems += [leak.message for leak in leaks]
    if problems:
        raise ConfigError("\n".join(dict.fromkeys(problems)))


def output_problems(config: Config, bundle: Path) -> Iterator[str]:
    """An installed copy is a new folder after each edit, so no log or state belongs in it."""
    if config.output_dir and config.output_dir.resolve().is_relative_to(bundle.resolve()):
        yield (
            "output_dir lies in Flower's installed copy of the app, which changes with every "
            "edit. Make it an absolute path on the server."
        )


def bundle_leaks(bundle: Path, config: Config | None) -> Iterator[Leak]:
    """Search an unpacked bundle by content: its files are copies, under whatever name."""
    secrets = {what: _lines(_read(path)) for what, path in _named_files(config)}
    source = _read(config.source) if config and config.source else None
    for path in sorted(bundle.rglob("*")):
        # Running the app leaves caches and a lock file in the installed copy.
        if not path.is_file() or path.suffix in (".pyc", ".lock"):
            continue
        name, content = path.relative_to(bundle).as_posix(), _read(path)
        if name == FAB_CONFIG_FILE:
            project: Any = parse_file(path)
            yield from run_config_leaks(flatten_dict(project["tool"]["flwr"]["app"].get("config")))
        elif path.suffix == ".py" and (private := _private_in_code(content)):
            yield Leak(
                f"{name} sets the guard's {private} in code, and every client gets the app's code. "
                "Move the config to a file on the server, and pass its absolute path."
            )
        elif what := _private_file(path, content, secrets, in_use=content == source):
            yield Leak(
                f"{name} holds {what}, and every client gets it with the app's bundle. Move it out "
                "of the app's folder, or let `fedsafe init APP` list it in .gitignore.",
                name,
            )


def run_config_leaks(run_config: Mapping[str, Any]) -> Iterator[Leak]:
    """Search a run config."""
    if private := _private_settings(guard_table(run_config)):
        yield Leak(
            f"The run config sets the guard's {private}, and every client gets the run config. "
            f"Move the config to a file on the server, and set {CONFIG_KEY} to its absolute path."
        )


def guard_table(run_config: Mapping[str, Any]) -> dict[str, Any]:
    """The guard's settings, if the run config holds a table. Flower flattens it to dotted keys."""
    prefix = f"{CONFIG_KEY}."
    flat = {key.removeprefix(prefix): x for key, x in run_config.items() if key.startswith(prefix)}
    return unflatten_dict(flat)


def _running_servers() -> Iterator[dict[str, Any]]:
    """The arguments with which Flower runs this process's ServerApp, in whichever thread.

    Neither an app nor its strategy is told where the app was installed.
    """
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code is run.__code__:
                yield frame.f_locals


def _named_files(config: Config | None) -> Iterator[tuple[str, Path]]:
    for name, plugin in config.defenses.items() if config else ():
        yield from ((f"{name}'s {option}", path) for option, path in _files_of(plugin))


def _files_of(plugin: Plugin) -> Iterator[tuple[str, Path]]:
    for option in sorted(plugin.model_fields_set):
        if isinstance(path := getattr(plugin, option), Path) and path.is_file():
            yield option, path


def _private_file(
    path: Path, content: bytes, secrets: Mapping[str, set[bytes]], in_use: bool
) -> str | None:
    is_data = path.suffix not in (".py", ".md")
    if is_data and any(all(key in content for key in keys) for keys in _VERDICT_KEYS):
        return "a run's verdicts"
    lines = _lines(content) if secrets else set()
    for what, secret in secrets.items():
        # Most of either file will do: an earlier draft or an extract gives as much away.
        if 2 * len(lines & secret) > min(len(lines), len(secret)):
            return what
    if _MENTIONS_PRIVATE.search(content):
        with suppress(ConfigError):  # Not every file of an app is a config.
            settings = parse_file(path)
            if isinstance(settings, Mapping) and (in_use or _is_guard_config(settings)):
                private = _private_settings(settings)
                return private and f"a guard's {private}"
    return None


def _private_in_code(content: bytes) -> str | None:
    if CONFIG_KEY.encode() not in content:
        return None
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(content)):
            if isinstance(node, ast.Dict):
                pairs = zip(node.keys, node.values, strict=True)
                settings = {literal(key): literal(value) for key, value in pairs if key}
                if _is_guard_config(settings) and (private := _private_settings(settings)):
                    return private
    return None


def literal(node: ast.expr) -> Any:
    """The value that is written out in code, or None if only running the code would tell."""
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def _is_guard_config(settings: Mapping[Any, Any]) -> bool:
    # An app's own settings may well hold a seed or names.
    names = set(map(setting_name, settings))
    return names <= Config.model_fields.keys() and bool(names & {"defenses", "block", "trust"})


def _private_settings(settings: Mapping[Any, Any]) -> str | None:
    # An empty list hides nothing, and nor does the default seed of 0.
    given = {setting_name(key) for key, value in settings.items() if value}
    return " and ".join(f"`{name}`" for name in PRIVATE_SETTINGS if name in given) or None


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8 * FAB_MAX_SIZE)  # The limit is on a bundle's packed size.


def _lines(content: bytes) -> set[bytes]:
    lines = {line.strip(b" \t,") for line in content.removeprefix(b"\xef\xbb\xbf").splitlines()}
    return {line for line in lines if len(line) >= TELLING_LINE}
