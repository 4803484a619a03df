"""Defenses as a grid lists them, where an option may depend on the task.

Besides what a guard's config takes, a grid may name a class by its import path, give `malicious`
as a percentage of the round, and give `train: as-clients`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from fedsafe_hooks import Plugin, State
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.lab.importing import import_class

AS_CLIENTS = "as-clients"


def sized_for(defenses: Any, per_round: int) -> Any:
    """Turn `malicious: 20%` into the nearest count, which is at least 1."""

    def sized(entry: Any) -> Any:
        if isinstance(entry, Mapping) and (
            share := re.fullmatch(r"(\d+) ?%", str(entry.get("malicious")))
        ):
            return {**entry, "malicious": max(1, (int(share[1]) * per_round + 50) // 100)}
        return entry

    return list(map(sized, defenses)) if isinstance(defenses, list) else sized(defenses)


def _untrained(state: State) -> State:
    """Stands in for the server's training where a guard is built only to be inspected."""
    return state


def build_guard(
    defenses: Any, train: Callable[[State], State] = _untrained, **settings: Any
) -> Guard:
    """A guard with these defenses. `train` trains on the server's examples as a client would."""

    def built(entry: Any) -> Any:
        options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
        if options.get("train") == AS_CLIENTS:
            options["train"] = train
        if isinstance(name := options.get("name"), str) and ":" in name:
            return import_class(options.pop("name").strip(), Plugin)(**options)
        return options if isinstance(entry, Mapping) else entry

    entries = defenses.split(",") if isinstance(defenses, str) else defenses or []
    listed = entries if isinstance(entries, list) else [entries]
    return Guard.from_config({"defenses": list(map(built, listed)), **settings})


def needs_server(defenses: Any) -> bool:
    """Whether some defenses can't work without the server's model or examples."""
    plugins = build_guard(sized_for(defenses, per_round=1)).defenses.values()
    return any(
        x.needs.server_model or x.needs.server_data or getattr(x, "train", None) is _untrained
        for x in plugins
    )
