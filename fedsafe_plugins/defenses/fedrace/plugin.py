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
    Memory,
    Needs,
    Round,
    Score,
    Scores,
    Training,
    Values,
    hookimpl,
)
from fedsafe_plugins.defenses.auto.measurements.layers import LayerChanges
from fedsafe_plugins.defenses.auto.rule import score
from fedsafe_plugins.defenses.auto.signals import find_signals
from fedsafe_plugins.defenses.fedrace import paper_rule
from fedsafe_plugins.models.classifier.deviance import LEAST_HOLDERS
from fedsafe_plugins.models.classifier.head import Head, ReadsHead
from fedsafe_plugins.models.classifier.representations import (
    REPRESENTATIONS,
    class_representations,
    evidence_problem,
    stack_evidence,
)

logger = logging.getLogger("fedsafe")


class FedRace(ReadsHead):
    """Flag clients whose last layer doesn't fit the round's median class representations.

    `rule: paper` sums D log D over classes, where D = -2 log p(class). In each of ceil(n / 2)
    random subsets' views it cuts these residuals in two where Theorem 1 bounds the error best,
    and excludes a client that is above the cut in most. The rest weigh equally. It needs 3
    replies and evidence, and accuses somebody even in a clean round.

    `rule: hardened` keeps that deviance, adds signals for what it is blind to, and flags only
    what stands out from honest clients. It works without evidence too, and uses example counts.

    Paper: FedRACE, When Large Models Meet Generalized Linear Models: Hierarchy Statistical
    Network for Secure Federated Learning.
    """

    rule: Literal["hardened", "paper"] = Field(
        default="hardened", description="paper: the detection as published"
    )

    @property
    def needs(self) -> Needs:
        if self.rule == "hardened":
            return Needs(limit=True, first_pass=self._read_layers)
        return Needs(clients=3, evidence=(REPRESENTATIONS,), equal_counts=True)

    @hookimpl
    def start_run(self, round: Round) -> None:
        if self.rule == "hardened":
            find_signals()  # A broken signal file must fail before the first round.
        head = self.judged_head(round.layout)
        logger.info("fedsafe: fedrace reads the last layer %s", head.description)

    @hookimpl
    def instruct_clients(self) -> Values:
        return {}

    @staticmethod
    @hookimpl
    def record_training(training: Training) -> AbstractContextManager[Evidence]:
        if training.batches is None or hasattr(training.batches, "__next__"):
            raise ConfigError("pass the client's batches as a loader or a list, to be read again.")
        return nullcontext(class_representations(training.model, training.batches))

    @hookimpl
    def check_evidence(self, round: Round, evidence: Evidence) -> str | None:
        return evidence_problem(evidence, self.judged_head(round.layout))

    @hookimpl
    def score_clients(self, round: Round, changes: Changes, memory: Memory) -> Scores:
        head = self.judged_head(round.layout)
        if self.rule == "paper":
            if evidence := stack_evidence(changes):
                return _vote(changes, evidence, head, round.generator)
            # Otherwise a client could switch the defense off by withholding its evidence.
            logger.warning(
                "fedsafe: no class was reported by %d clients, which `rule: paper` needs, so "
                "fedrace judged this round by its hardened rule.",
                LEAST_HOLDERS,
            )
        return score(changes, changes.once(self._read_layers), head, memory)

    def _read_layers(self, changes: Changes) -> LayerChanges:
        return LayerChanges(changes, self.judged_head(changes.layout))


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
