"""FedRoLA."""

import math
from collections import Counter
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import FLAG_BELOW, Changes, Memory, Needs, Plugin, Round, Score, Scores, hookimpl


class FedRoLA(Plugin):
    """Let a few drawn layers vote against look-alikes, and weigh clients by their record.

    As in the authors' code, every tensor is a layer, drawn by how often it has voted. A layer
    votes against the clients whose similarity reaches `threshold`, if they are under half. Those
    with the most votes are discounted by tanh(0.05 x earlier rounds), so the discount fades.
    Weights are divided by the highest, or by the second highest where the highest would flag a
    majority, and capped at 1. The mean that follows uses example counts. Needs 3 replies and
    stable ids.

    Paper: Yan et al., FedRoLA: Robust Federated Learning Against Model Poisoning via Layer-based
    Aggregation, KDD 2024.
    """

    similarity: Literal["pcsi", "lasi"] = Field(
        default="pcsi", description="the mean of the two highest cosines, or the cosine to the mean"
    )
    threshold: float = Field(default=0.9, gt=0, le=1, description="similarity that is suspect")
    layers: int = Field(default=3, ge=1, description="tensors drawn a round, or all if fewer")

    @property
    def needs(self) -> Needs:
        return Needs(clients=3)

    @hookimpl
    def score_clients(self, round: Round, changes: Changes, memory: Memory) -> Scores:
        votes = self._votes(round, changes, memory)
        most = max(votes.values(), default=1)
        weights, reasons = [], []
        for i, id_ in enumerate(changes.ids):
            accused = votes[i] == most
            record = memory.clients[id_]
            record["cleared"] = record.get("cleared", 0) + (not accused)
            record["judged"] = record.get("judged", 0) + 1
            trust = (record["cleared"] + 1) / (record["judged"] + 2)
            weights.append(trust * (math.tanh(0.05 * (round.number - 1)) if accused else 1))
            reasons.append(
                f"{most} of the drawn layers found it too like other clients" if accused else ""
            )
        scale = _scale(weights)
        return {
            id_: Score(
                min(1.0, weight / scale),
                reason or ("accused in earlier rounds" if weight < FLAG_BELOW * scale else ""),
                votes[i],
            )
            for i, (id_, weight, reason) in enumerate(
                zip(changes.ids, weights, reasons, strict=True)
            )
        }

    def _votes(self, round: Round, changes: Changes, memory: Memory) -> Counter[int]:
        keys = [key for key in changes.layout.keys if round.global_state[key].numel()]
        # Each layer's (alpha, beta): the draws in which it voted, and in which it abstained.
        records = [memory.run.setdefault(key, [1, 0]) for key in keys]
        chances = torch.tensor([alpha / (alpha + beta) for alpha, beta in records])
        drawn = chances.multinomial(min(self.layers, len(keys)), generator=round.generator)
        votes: Counter[int] = Counter()
        for layer in drawn.tolist():
            similarities = self._similarities(changes.only([keys[layer]]))
            suspects = (similarities >= self.threshold).nonzero().flatten().tolist()
            abstains = len(suspects) >= len(changes) / 2
            records[layer][abstains] += 1
            votes.update([] if abstains else suspects)
        return votes

    def _similarities(self, layer: Changes) -> Tensor:
        if self.similarity == "lasi":
            return (layer.gram.sum(dim=1) / layer.norms / layer.gram.sum().sqrt()).nan_to_num(0, 0)
        return layer.cosines.clone().fill_diagonal_(-1).topk(2).values.mean(dim=1)


def _scale(weights: list[float]) -> float:
    """The weight that counts as 1. One client's spotless record must not flag most others."""
    highest, second = sorted(weights, reverse=True)[:2]
    if second and sum(weight < FLAG_BELOW * highest for weight in weights) > len(weights) / 2:
        return second
    # Layers can accuse everybody between them, and in round 1 the discount is 0.
    return highest or 1
