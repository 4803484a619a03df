"""All that a guard carries from round to round, bounded in size."""

import heapq
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fedsafe_hooks import Outcome, State, Values
from fedsafe_plugins.engine.drafts import MemoryDraft, TableDraft
from fedsafe_plugins.storage.codec import copy_values


@dataclass
class Progress:
    """How far the run has come."""

    rounds: int = 0
    applied: int = 0
    stuck_in_a_row: int = 0
    last_skip: str | None = None
    drilled: int = 0
    """How many replies a drill has replaced."""
    seed: int | None = None
    """The secret seed that a deployment drew, if the config sets none."""


@dataclass
class History:
    """The run as it stands after some round.

    A round works on a draft, which takes the place of the history in one assignment at its end.
    So an error or an interrupt anywhere in a round leaves the history as it was.
    """

    progress: Progress = field(default_factory=Progress)
    standing: TableDraft = field(default_factory=TableDraft)
    """By client: how often it was flagged, and the last round that it was judged in."""
    memories: dict[str, MemoryDraft] = field(default_factory=lambda: defaultdict(MemoryDraft))
    """By plugin."""
    model: State | None = None
    """The model that the last round gave."""

    def draft(self) -> "History":
        """The history for the next round to change."""
        for table in self._tables():
            table.flush()
        draft = History(replace(self.progress), TableDraft(self.standing.base), model=self.model)
        for name, memory in self.memories.items():
            clients = TableDraft(memory.clients.base)
            draft.memories[name] = MemoryDraft(copy_values(memory.run), clients)
        return draft

    def note(self, outcome: Outcome, stuck: bool) -> None:
        """Count a round in."""
        progress, standing = self.progress, self.standing
        progress.rounds += 1
        progress.applied += outcome.skip_reason is None
        progress.stuck_in_a_row = progress.stuck_in_a_row + 1 if stuck else 0
        progress.last_skip = outcome.skip_reason or progress.last_skip
        progress.drilled += sum(verdict.drilled for verdict in outcome.verdicts.values())
        for name, verdict in outcome.verdicts.items():
            standing[name] = standing.get(name, (0, 0))[0] + verdict.flagged, outcome.number

    def forget_beyond(self, max_clients: int) -> None:
        """The least often flagged are forgotten first, and among those the longest unseen."""
        if (excess := len(self.standing) - max_clients) > 0:
            ranked = ((*standing, name) for name, standing in self.standing.merged().items())
            for *_, name in heapq.nsmallest(excess, ranked):
                for table in self._tables():
                    del table[name]

    def carry_over(self, old: str, new: str) -> None:
        """A client that is given a name during the run keeps its past."""
        if old in self.standing and new not in self.standing:
            for table in self._tables():
                if old in table:
                    table[new] = table.pop(old)

    def remembers(self, name: str | None = None) -> bool:
        """Whether a plugin knows something of this client, or of any."""
        tables = [memory.clients for memory in self.memories.values()]
        return any(name in table if name is not None else table for table in tables)

    def dump(self) -> dict[str, Any]:
        """Values for `restore`."""
        return {
            "progress": asdict(self.progress),
            "standing": self.standing.merged(),
            "memories": {
                name: {"run": memory.run, "clients": memory.clients.merged()}
                for name, memory in self.memories.items()
            },
        }

    @classmethod
    def restore(cls, saved: Values) -> "History":
        """Go on from what `dump` returned."""
        history = cls(Progress(**saved["progress"]), TableDraft(saved["standing"]))
        for name, memory in saved["memories"].items():
            history.memories[name] = MemoryDraft(memory["run"], TableDraft(memory["clients"]))
        return history

    def _tables(self) -> list[TableDraft]:
        return [self.standing, *(memory.clients for memory in self.memories.values())]
