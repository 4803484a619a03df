"""The `fedrace` defense."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import (
    Changes,
    ConfigError,
    Evidence,
    Host,
    Layout,
    Memory,
    Needs,
    Round,
    Score,
    Scores,
    Training,
    Values,
    hookimpl,
)
from fedsafe_plugins.defenses.auto import Auto
from fedsafe_plugins.defenses.fedrace import paper_rule
from fedsafe_plugins.models.classifier.deviance import LEAST_HOLDERS
from fedsafe_plugins.models.classifier.head import Head
from fedsafe_plugins.models.classifier.representations import (
    REPRESENTATIONS,
    class_representations,
    stack_evidence,
)

logger = logging.getLogger("fedsafe")


class FedRace(Auto):
    """Flag clients whose last layer doesn't fit the round's median class representations.

    `rule: paper` sums D log D over classes, where D = -2 log p(class). In each of ceil(n / 2)
    random subsets' views it cuts these residuals in two where Theorem 1 bounds the error best,
    and excludes a client that is above the cut in most. The rest weigh equally. It needs 3
    replies and evidence, and accuses somebody even in a clean round.

    `rule: hardened` is `auto` with one more signal, for which the server runs the last layer on
    the class representations. It works without evidence too, and uses example counts.

    Paper: FedRACE, When Large Models Meet Generalized Linear Models: Hierarchy Statistical
    Network for Secure Federated Learning.
    """

    rule: Literal["hardened", "paper"] = Field(
        default="hardened", description="paper: the detection as published"
    )

    def model_post_init(self, _: object) -> None:
        if self._has_no_classes:
            raise ConfigError("fedrace needs a classifier. With `head: none`, list `auto` instead.")
        if self.rule == "paper" and self.threshold != 1:
            raise ConfigError("`rule: paper` chooses its own cut. Leave `threshold` out.")

    @property
    def needs(self) -> Needs:
        if self.rule == "hardened":
            return super().needs
        return Needs(clients=3, evidence=(REPRESENTATIONS,), equal_counts=True)

    @hookimpl
    def start_run(self, round: Round, host: Host, memory: Memory) -> list[str]:
        head = self.judged_head(round.layout)
        if self.rule == "hardened":
            return super().start_run(round, host, memory)
        logger.info("fedsafe: fedrace reads the last layer %s", head.description)
        return []

    @hookimpl
    def instruct_clients(self, round: Round, memory: Memory) -> Values | None:
        # Clients give up no statistics that would go unread.
        return {} if self._classifier(round, memory) else None

    @staticmethod
    @hookimpl
    def record_training(training: Training) -> AbstractContextManager[Evidence]:
        if training.batches is None or hasattr(training.batches, "__next__"):
            raise ConfigError("pass the client's batches as a loader or a list, to be read again.")
        return nullcontext(class_representations(training.model, training.batches))

    @hookimpl
    def score_clients(self, round: Round, changes: Changes, memory: Memory) -> Scores:
        if self.rule == "paper":
            if evidence := stack_evidence(changes):
                return _vote(changes, evidence, self.judged_head(round.layout), round.generator)
            # Otherwise a client could switch the defense off by withholding its evidence.
            logger.warning(
                "fedsafe: no class was reported by %d clients, which `rule: paper` needs, so "
                "fedrace judged this round by its hardened rule.",
                LEAST_HOLDERS,
            )
        return super().score_clients(round, changes, memory)

    def _find_head(self, layout: Layout) -> Head | None:
        head = self.judged_head(layout)
        # A single output may be a regression's, unless the operator has named the layer.
        return head if head.outputs > 1 or self.head or self.rule == "paper" else None


def _vote(
    changes: Changes, evidence: tuple[Tensor, Tensor], head: Head, generator: torch.Generator
) -> Scores:
    # Subsets are of the clients that have something to show; every client is judged.
    subsets = paper_rule.draw_subsets(len(evidence[0]), generator)
    heads = head.read([update.state for update in changes.updates], changes.layout)
    residuals = paper_rule.residuals_by_subset(heads, evidence, subsets)
    cuts = paper_rule.theorem_one_cut(residuals)
    votes = (residuals > cuts).sum(dim=0).tolist()  # Eq. 16
    views, cut, means = len(subsets), cuts.mean().item(), residuals.mean(dim=0).tolist()
    scores = {}
    for id_, against, residual in zip(changes.ids, votes, means, strict=True):
        flagged = against > views / 2
        reason = (
            f"its last layer misreads the round's classes: residual {residual:.4g} "
            f"against a cut at {cut:.4g}, in {against} of {views} votes"
        )
        scores[id_] = Score(float(not flagged), reason if flagged else "", against, views / 2)
    return scores
