"""All that a guard carries from round to round, bounded in size."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedsafe_hooks import ConfigError, Memory, Outcome, Values
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.loading.binding import BoundPlugin


@dataclass
class Progress:
    """How far the run has come."""

    rounds: int = 0
    applied: int = 0
    stuck_in_a_row: int = 0
    last_skip: str | None = None


class History:
    """The plugins' memories, for at most `max_clients` clients.

    Beyond that the least often flagged are forgotten first, and among those the longest unseen.
    """

    def __init__(self, config: Config, plugins: Sequence[BoundPlugin]) -> None:
        self._config = config
        self._plugins = plugins
        self.progress = Progress()
        self._standing: dict[str, tuple[int, int]] = {}
        """By client: how often it was flagged, and the last round that it was judged in."""

    def note(self, outcome: Outcome, stuck: bool) -> None:
        """Count a round in."""
        progress, standing = self.progress, self._standing
        progress.rounds += 1
        progress.applied += outcome.skip_reason is None
        progress.stuck_in_a_row = progress.stuck_in_a_row + 1 if stuck else 0
        progress.last_skip = outcome.skip_reason
        for name, verdict in outcome.verdicts.items():
            standing[name] = standing.get(name, (0, 0))[0] + verdict.flagged, outcome.number

    def forget_excess(self) -> None:
        """Apply the bound."""
        standing = self._standing
        if (excess := len(standing) - self._config.max_clients) > 0:
            for _, name in heapq.nsmallest(excess, zip(standing.values(), standing, strict=True)):
                for table in self._tables():
                    table.pop(name, None)

    def carry_over(self, old: str, new: str) -> None:
        """A client that is given a name during the run keeps its past."""
        if old in self._standing and new not in self._standing:
            for table in self._tables():
                if old in table:
                    table[new] = table.pop(old)

    def remembers(self, name: str | None = None) -> bool:
        """Whether a plugin knows something of this client, or of any."""
        tables = [plugin.memory.clients for plugin in self._plugins]
        return any(name in table if name is not None else table for table in tables)

    def dump(self) -> dict[str, Any]:
        """Values for `restore`."""
        return {
            "settings": self._settings(),
            "progress": asdict(self.progress),
            "standing": self._standing,
            "memories": {plugin.name: vars(plugin.memory) for plugin in self._plugins},
        }

    def check(self, saved: Values, path: object) -> None:
        """Refuse a history that other settings made."""
        require_same(saved["settings"], self._settings(), path)

    def restore(self, saved: Values) -> None:
        """Go on from what `dump` returned."""
        self.progress = Progress(**saved["progress"])
        self._standing = {name: (flags, last) for name, (flags, last) in saved["standing"].items()}
        for plugin in self._plugins:
            memory = saved["memories"].get(plugin.name, vars(Memory()))
            plugin.memory = Memory(memory["run"], defaultdict(dict, memory["clients"]))

    def _tables(self) -> list[dict[str, Any]]:
        return [self._standing, *(plugin.memory.clients for plugin in self._plugins)]

    def _settings(self) -> dict[str, object]:
        config = self._config
        options = {
            f"{name}.{option}": _comparable(getattr(plugin, option))
            for name, plugin in config.defenses.items()
            for option in type(plugin).model_fields
        }
        return {
            "defenses": list(config.defenses),
            **options,
            **{key: _comparable(getattr(config, key)) for key in ("seed", "include", "exclude")},
            "drill": config.drill is not None,
        }


def require_same(saved: Mapping[str, object], now: Mapping[str, object], path: object) -> None:
    """Refuse to go on under settings that differ. One that only a later release has is let be."""
    for key in now:
        if saved.get(key, now[key]) != now[key]:
            raise ConfigError(
                f"{path} was saved with {key} = {saved[key]!r}, and this run has {now[key]!r}. "
                "Go on with the saved setting, or start afresh in another output_dir."
            )


def _comparable(value: object) -> object:
    """A setting as it is saved. A file may move, and an object may be built anew."""
    if isinstance(value, Path):
        return value.name
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    return value if isinstance(value, str | int | float | None) else "an object"
