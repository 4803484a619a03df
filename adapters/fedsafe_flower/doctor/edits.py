"""The edits that turn a guard on in a Flower app, and keep its secrets out of the bundle."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from fedsafe_flower._bundle import bundle_leaks
from fedsafe_flower.doctor.app import BOTH, App, check_installed_paths, configs_in_code
from fedsafe_flower.serverapp import APP_KEY, WRAPPER
from fedsafe_plugins import (
    CONFIG_KEY,
    LOG_NAME,
    Config,
    ConfigError,
    FedSafeError,
    guard_table,
    parse_text,
    run_config_leaks,
    setting_name,
)
from fedsafe_plugins.doctor.stub_imports import read_guard

HEADING = "# Private to the server. Flower leaves what is listed here out of the app's bundle."


@dataclass(frozen=True)
class Edit:
    """One file's text, before and after."""

    path: Path
    old: str
    new: str


def plan(app: App, given: str | None) -> list[Edit]:
    """The edits that are still missing. `given` replaces the config that the app has."""
    in_code = configs_in_code(app.server())
    if in_code and app.wrapped:
        raise ConfigError(BOTH)
    if in_code and given is not None:
        raise ConfigError("The app's code calls defend(). Give the config there, not in --config.")
    config = None
    if given is not None:
        config = read_guard(given, app.folder).config
    elif not in_code or in_code[0] is not None:
        # The app's own config may be for another machine. Its faults are for the doctor to tell.
        with suppress(FedSafeError):
            source = app.locate(in_code[0]) if in_code else _table(app, None) or app.local_source()
            config = read_guard(source, app.folder).config
    with app.bundle() as bundle:
        leaks = bundle_leaks(bundle, config)
        private = list(filter(None, leaks.values()))
        value = _table(app, given) or _config_value(app, given, config, private, bundle)
    # A new config takes the place of the run config's table, and so of its secrets.
    replaced = [] if value is None else list(run_config_leaks(app.run_config))
    leaks |= dict.fromkeys(kept := list(run_config_leaks({CONFIG_KEY: value})))
    replaced = [leak for leak in replaced if leak not in kept]
    if lasting := [leak for leak, file in leaks.items() if not file and leak not in replaced]:
        raise ConfigError("\n".join(lasting))
    # In this order, so that a failure in between never leaves a run that gives secrets away.
    edits = [_ignore(app.folder / ".gitignore", _patterns(app, config, private))]
    edits += [] if in_code else [_wrap(app, value)]
    return [edit for edit in edits if edit.new != edit.old]


def _table(app: App, given: str | None) -> dict[str, Any] | None:
    """Settings that are written out, with their paths made absolute. None if nothing changes."""
    inline = given is not None and given.lstrip().startswith("{")
    table = parse_text(given) if given and inline else {} if given else guard_table(app.run_config)
    absolute = {
        key: str((Path.cwd() if inline else app.folder) / Path(str(x)).expanduser())
        for key, x in table.items()
        if setting_name(key) in ("output_dir", "start_from")
    }
    if any(isinstance(x, list | type(None)) for x in table.values()):
        raise ConfigError("Flower's run config holds no lists. Put this config in a file.")
    return table | absolute if inline or table | absolute != table else None


def _config_value(
    app: App, given: str | None, config: Config | None, private: list[str], bundle: Path
) -> str | None:
    """What the run config's key must become, or None if it is right as it is."""
    if given is None and not app.guard_keys:
        return "auto"
    if not (config and config.source):
        return given
    if given is None and Path(app.run_config.get(CONFIG_KEY, "")).expanduser().is_absolute():
        return None
    source = config.source.resolve()
    # A config stays in the bundle, where it works on any server, if it needs nothing left out.
    if source.is_relative_to(app.folder):
        name = source.relative_to(app.folder).as_posix()
        for file in private:
            (bundle / file).unlink()
        with suppress(ConfigError):
            check_installed_paths({CONFIG_KEY: name}, bundle)
            return name
    return str(source)


def _patterns(app: App, config: Config | None, private: list[str]) -> list[str]:
    # The oldest releases bundle TOML too, and match absolute paths, which an anchor would miss.
    patterns = [("**/" if name.endswith(".toml") else "/") + _escaped(name) for name in private]
    output = config and config.output_dir
    if output and output.resolve().is_relative_to(app.folder):
        patterns += [LOG_NAME, "rounds.*.jsonl"]  # for the logs that runs have yet to write
    return patterns


def _escaped(name: str) -> str:
    return re.sub(r"[\\*?\[]", r"\\\g<0>", name)


def _ignore(path: Path, patterns: Iterable[str]) -> Edit:
    old = _read(path) if path.exists() else ""
    lines = old.splitlines()
    # A later "!" line can undo a pattern, so only those after the last one count.
    undone = max((i for i, line in enumerate(lines) if line.startswith("!")), default=-1)
    missing = [pattern for pattern in patterns if pattern not in lines[undone + 1 :]]
    if missing and HEADING not in lines:
        missing = [*([""] if lines else []), HEADING, *missing]
    end = "\r\n" if "\r\n" in old else "\n"
    unended = end if missing and old and not old.endswith("\n") else ""
    return Edit(path, old, old + unended + "".join(line + end for line in missing))


def _wrap(app: App, value: str | dict[str, Any] | None) -> Edit:
    path = app.folder / "pyproject.toml"
    old = _read(path)
    # tomlkit keeps the line endings that it finds, but ends new lines in LF.
    windows = old.count("\r\n") == old.count("\n")
    document: Any = tomlkit.parse(old.replace("\r\n", "\n") if windows else old)

    def settings() -> Any:
        # Afresh each time: a view of a table that is spread over the file misses later edits.
        return document["tool"]["flwr"]["app"]

    if "config" not in settings():
        settings()["config"] = {}
    if value is not None and value != app.run_config.get(CONFIG_KEY):
        for key in list(settings()["config"]):
            if key.partition(".")[0] == CONFIG_KEY and CONFIG_KEY not in app.run_config:
                del settings()["config"][key]
        if isinstance(value, dict):
            (table := tomlkit.inline_table()).update(value)
        settings()["config"][CONFIG_KEY] = table if isinstance(value, dict) else value
    if not app.wrapped:
        settings()["config"][APP_KEY] = app.components["serverapp"]
        settings()["components"]["serverapp"] = WRAPPER
    new = tomlkit.dumps(document)
    return Edit(path, old, new.replace("\n", "\r\n") if windows else new)


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8, so Flower ignores it. Save it as UTF-8."
        ) from error
