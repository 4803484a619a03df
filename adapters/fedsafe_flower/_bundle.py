"""What every client gets of an app, its bundle and its run config, and what must not be in them."""

import re
import sys
from pathlib import Path
from typing import Any

from fedsafe_plugins import (
    Config,
    ConfigError,
    parse_file,
    private_files,
    refuse_output_in,
    run_config_leaks,
)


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
    for bundle in copies[:1]:
        refuse_output_in(bundle, config)
        run_config = context.run_config if context else getattr(run, "override_config", {})
        if not simulated and (
            leaks := [*bundle_leaks(bundle, config), *run_config_leaks(run_config)]
        ):
            raise ConfigError("\n".join(dict.fromkeys(leaks)))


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
