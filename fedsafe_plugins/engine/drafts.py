"""Changing history without touching it, so that work which is abandoned leaves no trace."""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from fedsafe_hooks import Memory
from fedsafe_plugins.storage.codec import copy_values


class TableDraft(MutableMapping[str, Any]):
    """Entries by client id. Each is copied from `base` when it is first read.

    So a draft costs as much as the round's clients, however many the table holds. Like a
    `defaultdict`, it gives a new client an empty dict.
    """

    def __init__(self, base: MutableMapping[str, Any] | None = None) -> None:
        self.base = {} if base is None else base
        self._changed: dict[str, Any] = {}
        """None stands for a deleted entry."""

    def flush(self) -> None:
        """Write the changes into `base`. If that is interrupted, it can be repeated."""
        for key, value in self._changed.items():
            if value is not None:
                self.base[key] = value
            elif key in self.base:
                del self.base[key]
        self._changed = {}

    def merged(self) -> dict[str, Any]:
        """Every entry, not copied, for reading only."""
        return {key: x for key, x in {**self.base, **self._changed}.items() if x is not None}

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def setdefault(self, key: str, default: Any = None) -> Any:
        self[key] = self.get(key, default)
        return self[key]

    def pop(self, key: str, default: Any = None) -> Any:
        value, self._changed[key] = self.get(key, default), None
        return value

    def __getitem__(self, key: str) -> Any:
        if self._changed.get(key) is None:
            self._changed[key] = copy_values(self.base[key]) if key in self else {}
        return self._changed[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._changed[key] = value

    def __delitem__(self, key: str) -> None:
        self._changed[key] = None

    def __contains__(self, key: Any) -> bool:
        return self._changed[key] is not None if key in self._changed else key in self.base

    def __iter__(self) -> Iterator[str]:
        return iter([key for key in dict.fromkeys([*self.base, *self._changed]) if key in self])

    def __len__(self) -> int:
        added = ((x is not None) - (key in self.base) for key, x in self._changed.items())
        return len(self.base) + sum(added)


@dataclass
class MemoryDraft(Memory):
    """A plugin's memory."""

    clients: TableDraft = field(default_factory=TableDraft)

    def draft(self) -> "MemoryDraft":
        """A copy to change. `adopt` keeps the changes."""
        return MemoryDraft(copy_values(self.run), TableDraft(self.clients))

    def adopt(self, draft: "MemoryDraft") -> None:
        """Keep the changes that were made to a draft of this memory."""
        draft.clients.flush()
        self.run = draft.run
