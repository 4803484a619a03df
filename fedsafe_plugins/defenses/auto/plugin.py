"""The defense for whoever names none."""

import logging
from contextlib import suppress

from fedsafe_hooks import (
    Changes,
    ConfigError,
    Evidence,
    Layout,
    Memory,
    Needs,
    Round,
    Scores,
    State,
    hookimpl,
)
from fedsafe_plugins.defenses.auto.measurements.layers import LayerChanges
from fedsafe_plugins.defenses.auto.rule import score
from fedsafe_plugins.defenses.auto.signals import find_signals
from fedsafe_plugins.models.classifier.head import Head, ReadsHead
from fedsafe_plugins.models.classifier.representations import evidence_problem

# A wider last layer is a vocabulary, and comparing all its pairs of rows would take too long.
MAX_CLASSES = 2048
ENOUGH_TO_VOTE = 4

logger = logging.getLogger("fedsafe")


class Auto(ReadsHead):
    """FedRACE's hardened rule, with as many of its signals as the model allows.

    Any model is judged by the size and direction of each layer's change; a classifier also by
    what its last layer is pulled toward. Needs nothing from clients and no count of attackers,
    and uses class representations if they are sent. The mean uses example counts.

    Paper: none; the deviance is FedRACE's.
    """

    @property
    def needs(self) -> Needs:
        return Needs(limit=True, first_pass=self._read_layers)

    @hookimpl
    def start_run(self, round: Round, memory: Memory) -> None:
        find_signals()  # A broken signal file must fail before the first round.
        head = self._find_head(round.layout)
        # Decided once: if clients keep the head, a later state ends in a hidden layer.
        if memory.run.setdefault("classifier", head is not None) and head:
            chose = f"a classifier that ends in {head.description}"
            blind = "poison that is small and looks like a rare class"
        elif _is_lora(round.global_state):
            chose = "a LoRA adapter"
            blind = "ordinary fine-tuning on harmful data: add `live-probe` for that"
        else:
            chose = "a model with no clear last layer (set `head` if it is a classifier)"
            blind = "flipped labels and backdoors in updates of the usual size"
        logger.info("fedsafe: auto guards %s. It can't catch %s.", chose, blind)

    @hookimpl
    def check_evidence(self, round: Round, evidence: Evidence, memory: Memory) -> str | None:
        head = self._find_head(round.layout) if memory.run["classifier"] else None
        return evidence_problem(evidence, head) if head else None

    @hookimpl
    def score_clients(self, round: Round, changes: Changes, memory: Memory) -> Scores:
        if len(changes) < ENOUGH_TO_VOTE and not memory.run.get("warned"):
            memory.run["warned"] = True
            logger.warning(
                "fedsafe: %d replies are too few for a majority, so auto compares them with "
                "earlier rounds. It may miss a client that was bad from the start, or two that "
                "work together. Sample more clients per round: "
                "fraction_train in Flower, client_num_per_round in FedML, --sample_clients in "
                "OpenFedLLM.",
                len(changes),
            )
        head = self._find_head(round.layout)
        if head and not memory.run["classifier"]:
            return score(changes, LayerChanges(changes, None), None, memory)
        return score(changes, changes.once(self._read_layers), head, memory)

    def _read_layers(self, changes: Changes) -> LayerChanges:
        return LayerChanges(changes, self._find_head(changes.layout))

    def _find_head(self, layout: Layout) -> Head | None:
        if self.head is not None:
            return self.judged_head(layout)
        with suppress(ConfigError):
            head = self.judged_head(layout)
            return head if head.classes <= MAX_CLASSES else None
        return None


def _is_lora(state: State) -> bool:
    return any("lora_" in key for key in state)
