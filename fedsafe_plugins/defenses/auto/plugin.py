"""The defense for whoever names none."""

import logging

from pydantic import Field

from fedsafe_hooks import (
    Changes,
    Evidence,
    Host,
    Layout,
    Memory,
    Needs,
    Round,
    Scores,
    Text,
    hookimpl,
)
from fedsafe_plugins.defenses.auto.blind_spots import FEW_CLIENTS, blind_spots
from fedsafe_plugins.defenses.auto.classifier import find_classifier
from fedsafe_plugins.defenses.auto.layers import LayerChanges
from fedsafe_plugins.defenses.auto.measurements import LEAST_PEERS, Measurements
from fedsafe_plugins.defenses.auto.rule import judge
from fedsafe_plugins.defenses.auto.signals import find_signals
from fedsafe_plugins.models.classifier.head import Head, ReadsHead
from fedsafe_plugins.models.classifier.representations import evidence_problem

logger = logging.getLogger("fedsafe")


class Auto(ReadsHead):
    """Limit every reply, watch the unusual ones, and exclude those that show signs of harm.

    A small fitted network scores each update for three kinds of harm: damage to the whole model,
    wrong labels and a backdoor. Size alone never accuses. Needs nothing from clients and no count
    of attackers, and uses class representations if they are sent. The mean uses example counts.

    Paper: none.
    """

    head: Text | None = Field(
        default=None,
        description="the last layer's key prefix, or `none` if the model is not a classifier; "
        "None: found from the state",
    )
    threshold: float = Field(
        default=1.0,
        gt=0,
        description="the suspicion at which a reply is flagged; higher flags less",
    )

    @property
    def needs(self) -> Needs:
        return Needs(limit=True, first_pass=self._read_layers)

    @hookimpl
    def start_run(self, round: Round, host: Host, memory: Memory) -> list[str]:
        find_signals()  # A broken signal file must fail before the first round.
        # Decided once: if clients keep the head, a later state ends in a hidden layer.
        memory.run.setdefault("classifier", self._find_head(round.layout) is not None)
        head = self._classifier(round, memory)
        model = f"a classifier that ends in {head.description}" if head else "not a classifier"
        logger.info("fedsafe: the model is taken to be %s", model)
        spots = blind_spots(round.global_state, head, self._has_no_classes, host)
        memory.run["warned"] = FEW_CLIENTS in spots
        return spots

    @hookimpl
    def check_evidence(self, round: Round, evidence: Evidence, memory: Memory) -> str | None:
        head = self._classifier(round, memory)
        return evidence_problem(evidence, head) if head else None

    @hookimpl
    def score_clients(self, round: Round, changes: Changes, memory: Memory) -> Scores:
        # Most toolkits don't say beforehand how many clients a round will have.
        if len(changes) < LEAST_PEERS and not memory.run.get("warned"):
            memory.run["warned"] = True
            logger.warning("fedsafe: auto has a blind spot. %s", FEW_CLIENTS)
        head, layers = self._classifier(round, memory), changes.once(self._read_layers)
        return judge(Measurements(changes, layers, head, memory), round.number, self.threshold)

    @property
    def _has_no_classes(self) -> bool:
        return (self.head or "").lower() == "none"

    def _read_layers(self, changes: Changes) -> LayerChanges:
        return LayerChanges(changes, self._find_head(changes.layout))

    def _classifier(self, round: Round, memory: Memory) -> Head | None:
        return self._find_head(round.layout) if memory.run.get("classifier", True) else None

    def _find_head(self, layout: Layout) -> Head | None:
        if self.head is None:
            return find_classifier(layout, self.transposed)
        return None if self._has_no_classes else self.judged_head(layout)
