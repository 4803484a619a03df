"""FLShield's hooks."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import (
    Changes,
    ConfigError,
    Evidence,
    Memory,
    Needs,
    Plugin,
    Round,
    Score,
    Scores,
    SkipRound,
    Training,
    Values,
    hookimpl,
)
from fedsafe_plugins.defenses.baselines.flshield import representatives, validation
from fedsafe_plugins.defenses.common import clip_factors

MIN_CLIENTS_TO_CLUSTER = 10


class FLShield(Plugin):
    """Have the clients validate representative models, and exclude those behind the worse half.

    A representative is a cluster's mean, or one change blended with those like it. It scores
    the least, over classes, by which it lowers the loss, according to the larger of two groups
    of validators. A class that a validator lacks takes the others' median, where the authors
    impute by regression. The clients left weigh min(1, median norm / |u|), at a server rate of 1.
    Needs 3 replies, a classifier, and a second exchange with clients. Excludes clients in clean
    rounds too. Ignores example counts.

    Paper: Kabir et al., FLShield: A Validation Based Federated Learning Framework to Defend
    Against Poisoning Attacks, IEEE S&P 2024.
    """

    form: Literal["cluster", "bijective"] = Field(
        default="cluster", description="the representatives; under 10 replies always bijective"
    )
    blend: float = Field(
        default=0.75, ge=0, le=1, description="tau: the others' part, if bijective"
    )
    per_class: int = Field(default=30, ge=1, description="examples that a client checks a class on")

    @property
    def needs(self) -> Needs:
        return Needs(clients=3, exchange=True, equal_counts=True, gram=True)

    @hookimpl
    def score_clients(self, round: Round, changes: Changes, memory: Memory) -> Scores:
        memory.run["median_norm"] = float(changes.norms.quantile(0.5))
        stands_for, mixes = self._representatives(changes, round.seed)
        start = round.global_state
        candidates = [changes.layout.apply(changes.weighted_sum(mix), start) for mix in mixes]
        question = {"states": [dict(start), *candidates], "per_class": self.per_class}
        answers = round.ask_clients(dict.fromkeys(changes.ids, question))
        gains = validation.pool(answers.values(), len(mixes), round.seed)
        if gains is None:
            raise SkipRound("no client validated the candidates")
        worst = gains.amin(dim=1)
        kept = worst.argsort(descending=True, stable=True)[: (len(mixes) + 1) // 2].tolist()
        cut = float(worst[kept[-1]])
        reason = f"its representative is in the worse half of {len(mixes)} on the clients' data"
        return {
            id_: Score(float(own in kept), "" if own in kept else reason, float(worst[own]), cut)
            for id_, own in zip(changes.ids, stands_for.tolist(), strict=True)
        }

    @hookimpl
    def pre_aggregate(self, changes: Changes, memory: Memory) -> Changes:
        factors = clip_factors(changes.norms, memory.run["median_norm"])
        return changes.scaled(factors / factors.mean() if factors.any() else factors)

    @staticmethod
    @hookimpl
    def answer_server(question: Values, training: Training) -> Evidence:
        if training.batches is None:
            raise ConfigError("pass the client's labelled batches, at best held-out ones.")
        return validation.measure(
            training.model, training.batches, question["states"], question["per_class"]
        )

    def _representatives(self, changes: Changes, seed: int) -> tuple[Tensor, Tensor]:
        """Each client's representative, and each representative as weights on the changes."""
        if self.form == "bijective" or len(changes) < MIN_CLIENTS_TO_CLUSTER:
            return torch.arange(len(changes)), representatives.bijective(changes, self.blend)
        labels = representatives.cluster(changes, seed)
        members = torch.nn.functional.one_hot(labels).T.double()
        return labels, members / members.sum(dim=1, keepdim=True)
