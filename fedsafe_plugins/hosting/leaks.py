"""Finding what must stay on the server in files that a toolkit sends to its clients."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedsafe_hooks import ConfigError
from fedsafe_plugins.config.files import parse_file
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.config.reading import setting_name
from fedsafe_plugins.hosting.shipped_config import CONFIG_KEY, guard_table

PRIVATE_SETTINGS = ("block", "trust", "names", "seed")
# Shorter lines, such as brackets and field names, are in files that have nothing else in common.
MIN_LINE_LENGTH = 32
MAX_BYTES_READ = 80 << 20

_MENTIONS_PRIVATE = re.compile("|".join(PRIVATE_SETTINGS).encode(), re.IGNORECASE)
# Keys that only a round's record, or the summary of a run, has.
_VERDICT_KEYS = ((b'"verdicts":', b'"skip_reason":'), (b'"last_flagged_reasons":',))


def private_files(folder: Path, config: Config | None) -> Iterator[tuple[Path, str]]:
    """Yield each file that holds something private, and what that is.

    The search is by content, because what clients get are copies, under whatever name.
    """
    secrets = {
        f"{name}'s {option}": _lines(_read(path))
        for name, plugin in (config.defenses if config else {}).items()
        for option in sorted(plugin.model_fields_set)
        if isinstance(path := getattr(plugin, option), Path) and path.is_file()
    }
    source = _read(config.source) if config and config.source else None
    for path in sorted(folder.rglob("*")):
        # Running an app leaves caches and a lock file beside it.
        if path.is_file() and path.suffix not in (".pyc", ".lock"):
            content = _read(path)
            if what := _private_content(path, content, secrets, in_use=content == source):
                yield path, what


def run_config_leaks(run_config: Mapping[str, Any]) -> Iterator[str]:
    """Search a run config."""
    if private := private_settings(guard_table(run_config)):
        yield (
            f"The run config sets the guard's {private}, and every client gets the run config. "
            f"Move the config to a file on the server, and set {CONFIG_KEY} to its absolute path."
        )


def private_settings(settings: Mapping[Any, Any]) -> str | None:
    """Name those of a config's settings that clients must not see."""
    # An empty list hides nothing, and nor does a seed of 0.
    given = {setting_name(key) for key, value in settings.items() if value}
    return " and ".join(f"`{name}`" for name in PRIVATE_SETTINGS if name in given) or None


def literal(node: ast.expr) -> Any:
    """The value that is written out in code, or None if only running the code would tell."""
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def _private_content(
    path: Path, content: bytes, secrets: Mapping[str, set[bytes]], in_use: bool
) -> str | None:
    is_data = path.suffix not in (".py", ".md")
    if is_data and any(all(key in content for key in keys) for keys in _VERDICT_KEYS):
        return "a run's verdicts"
    for settings in _settings_in(path, content) if _MENTIONS_PRIVATE.search(content) else ():
        names = set(map(setting_name, settings))
        # An app's own settings may well hold a seed or names.
        is_ours = names <= Config.model_fields.keys() and names & {"defenses", "block", "trust"}
        if (in_use or is_ours) and (private := private_settings(settings)):
            return f"a guard's {private}"
    lines = _lines(content) if secrets else set()
    # Most of either file will do: an earlier draft or an extract gives as much away.
    shared = (what for what, x in secrets.items() if 2 * len(lines & x) > min(len(lines), len(x)))
    return next(shared, None)


def _settings_in(path: Path, content: bytes) -> Iterator[Mapping[Any, Any]]:
    """A settings file's mapping, or each dict that is written out in code that uses the guard."""
    with suppress(ConfigError, SyntaxError, ValueError):  # Not every file of an app parses.
        if path.suffix == ".py" and b"fedsafe" in content:
            for node in ast.walk(ast.parse(content)):
                if isinstance(node, ast.Dict):
                    pairs = zip(node.keys, node.values, strict=True)
                    yield {literal(key): literal(value) for key, value in pairs if key}
        elif isinstance(settings := parse_file(path), Mapping):
            yield settings


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES_READ)


def _lines(content: bytes) -> set[bytes]:
    lines = {line.strip(b" \t,") for line in content.removeprefix(b"\xef\xbb\xbf").splitlines()}
    return {line for line in lines if len(line) >= MIN_LINE_LENGTH}
