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
    Needs,
    Plugin,
    Round,
    Score,
    Scores,
    Training,
    Values,
    hookimpl,
)
from fedsafe_plugins.defenses.fedrace import detection
from fedsafe_plugins.defenses.fedrace.head import find_head
from fedsafe_plugins.defenses.fedrace.representations import (
    COUNTS,
    REPRESENTATIONS,
    class_representations,
)

# One client can be a subset's only holder of a class. Its claim must not overflow all logits.
MAX_REPRESENTATION = 1e9

logger = logging.getLogger("fedsafe")


class FedRace(Plugin):
    """Flag clients whose last layer misreads the round's median class representations.

    A client's residual is the sum over classes of D log D, where D = -2 log p(class). In each of
    ceil(n / 2) random subsets' views, the residuals are cut in two where Theorem 1 bounds the
    error best; a client above the cut in most views is excluded. The rest weigh equally.

    Needs a classifier, 3 replies with an honest majority, and class representations from
    clients. The cut always falls somewhere, so it also accuses honest clients in a clean round.

    Paper: FedRACE, When Large Models Meet Generalized Linear Models: Hierarchy Statistical
    Network for Secure Federated Learning.
    """

    rule: Literal["paper"] = Field(default="paper", description="the detection as published")
    head: str | None = Field(
        default=None,
        coerce_numbers_to_str=True,
        description="the last layer's key prefix; None: found from the state",
    )

    @property
    def needs(self) -> Needs:
        return Needs(clients=3, evidence=(REPRESENTATIONS,), equal_counts=True)

    @hookimpl
    def start_run(self, round: Round) -> None:
        head = find_head(round.global_state, self.head)
        logger.info(
            "fedsafe: fedrace reads %r as the last layer, of %d classes", head.name, head.classes
        )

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
        if REPRESENTATIONS not in evidence and COUNTS not in evidence:
            return None
        head = find_head(round.global_state, self.head)
        for name, shape in (
            (REPRESENTATIONS, (head.classes, head.features)),
            (COUNTS, (head.classes,)),
        ):
            if name not in evidence or evidence[name].shape != shape:
                return f"{name} must have shape {shape}, to fit the `head` {head.name!r}"
        if evidence[REPRESENTATIONS].float().abs().max() > MAX_REPRESENTATION:
            return f"{REPRESENTATIONS} holds a value beyond {MAX_REPRESENTATION:.0e}"
        if evidence[COUNTS].float().min() < 0:
            return f"{COUNTS} holds a negative count"
        return None

    @hookimpl
    def score_clients(self, round: Round, changes: Changes) -> Scores:
        head = find_head(round.global_state, self.head)
        representations, has_class = _stack_evidence(changes)
        # Subsets are of the clients that have something to show; every client is judged.
        subsets = detection.draw_subsets(len(representations), round.generator)
        medians, known = detection.median_representations(representations, has_class, subsets)
        residuals = detection.client_residuals(*head.of_clients(changes), medians, known)
        cuts = detection.theorem_one_cut(residuals)
        votes = (residuals > cuts).sum(dim=0).tolist()  # Eq. 16
        views, cut = len(subsets), cuts.mean().item()
        scores = {}
        for id_, against, residual in zip(
            changes.ids, votes, residuals.mean(dim=0).tolist(), strict=True
        ):
            flagged = against > views / 2
            reason = (
                f"its last layer misreads the round's classes: residual {residual:.4g} "
                f"against a cut at {cut:.4g}, in {against} of {views} votes"
            )
            scores[id_] = Score(float(not flagged), reason if flagged else "", against, views / 2)
        return scores


def _stack_evidence(changes: Changes) -> tuple[Tensor, Tensor]:
    layout = changes.layout
    sent = [update.evidence for update in changes.updates if REPRESENTATIONS in update.evidence]
    representations, counts = (
        torch.stack([evidence[name].detach().to(layout.device, layout.dtype) for evidence in sent])
        for name in (REPRESENTATIONS, COUNTS)
    )
    return representations, counts > 0
