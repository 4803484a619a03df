"""What a run left behind, and the figures that docs/real-apps.md quotes."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Results:
    folder: Path

    @property
    def rounds(self):
        """The guard's log. An unguarded run has none."""
        logs = self.folder.glob("log/rounds.jsonl")
        return [json.loads(line) for log in logs for line in log.read_text().splitlines()]

    @property
    def flags(self):
        """In how many rounds each client was flagged."""
        verdicts = [item for round in self.rounds for item in round["verdicts"].items()]
        return Counter(int(id_) for id_, verdict in verdicts if verdict["flagged"])


def report(figures, runs):
    """Print the figures, for `pytest -s`, and return them."""
    flags = [dict(sorted(run.flags.items())) for run in runs if run.rounds]
    print("\nFIGURES", *(f"{figure:.2f}" for figure in figures), "flagged:", *flags)
    return figures
