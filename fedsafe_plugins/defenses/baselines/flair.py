"""FLAIR."""

import torch
from pydantic import Field

from fedsafe_hooks import Aggregate, Changes, Memory, Needs, Plugin, hookimpl
from fedsafe_plugins.defenses.common import recall, score_shares
from fedsafe_plugins.kernels import flipped_squares


class Flair(Plugin):
    """Average by softmax(reputation), which falls for flipping too many signs or too few.

    A flip score is the sum of squares of the coordinates whose sign differs from the last
    aggregate's. The c lowest and c highest lose 1 - 2c/n in every round, attacked or not, and the
    rest gain 2c/n. The softmax runs over the round's clients. No share is ever 0, so list
    `norm-clip` first. Needs n > 2c replies, c being `malicious`, and stable ids. Ignores example
    counts. Remembers one sign a coordinate.

    Paper: Sharma et al., FLAIR: Defense against Model Poisoning Attack in Federated Learning,
    ASIA CCS 2023.
    """

    malicious: int | None = Field(
        default=None, ge=0, description="attackers a round; None: a fifth of it, and at least 1"
    )
    decay: float = Field(
        default=0.99, ge=0, le=1, description="reputation kept from round to round"
    )

    @property
    def needs(self) -> Needs:
        return Needs(clients=2 * (1 if self.malicious is None else self.malicious) + 1, fewest=3)

    @hookimpl
    def aggregate(self, changes: Changes, memory: Memory) -> Aggregate:
        n = len(changes)
        c = max(1, n // 5) if self.malicious is None else min(self.malicious, (n - 1) // 2)
        signs = recall(memory.run.get("signs"), changes.layout)
        flips = changes.total(lambda columns, block: flipped_squares(block, signs[columns]))
        for past in memory.clients.values():
            past["reputation"] *= self.decay
        for rank, i in enumerate(flips.argsort(stable=True).tolist()):
            past = memory.clients[changes.ids[i]]
            penalty = 0 if c <= rank < n - c else 1
            past["reputation"] = past.get("reputation", 0.0) + 2 * c / n - penalty
        reputations = torch.tensor(
            [memory.clients[id_]["reputation"] for id_ in changes.ids], dtype=torch.float64
        )
        shares = reputations.softmax(dim=0)
        change = changes.weighted_sum(shares)
        memory.run["signs"] = change.sign().to(torch.int8)
        return Aggregate(change, score_shares(changes.ids, shares, reputations, "reputation"))
