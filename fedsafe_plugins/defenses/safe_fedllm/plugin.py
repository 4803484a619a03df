"""The server's side of Safe-FedLLM."""

import math
import statistics
import warnings
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, InstanceOf
from torch import Tensor

from fedsafe_hooks import (
    FLAG_BELOW,
    MAX_EVIDENCE_BYTES,
    Changes,
    Evidence,
    Memory,
    Needs,
    Plugin,
    Round,
    Score,
    Scores,
    SkipRound,
    State,
    Training,
    Values,
    hookimpl,
)
from fedsafe_plugins.defenses.safe_fedllm import equations
from fedsafe_plugins.defenses.safe_fedllm.backbone import check_backbone
from fedsafe_plugins.defenses.safe_fedllm.client import recording
from fedsafe_plugins.defenses.safe_fedllm.client.steps import STEPS
from fedsafe_plugins.defenses.safe_fedllm.features import features, sketch, unit
from fedsafe_plugins.defenses.safe_fedllm.probe import THRESHOLD, LoraProbe
from fedsafe_plugins.models.llm.lora import is_untrained, plain_keys

MAX_STEPS = 32
SKETCH_WIDTHS = (1 << 10, 1 << 14)
# For a probe that doesn't say how it was trained: OpenFedLLM's usual settings.
LOCAL_TRAINING = {"steps": 10, "learning_rate": 5e-5}


class SafeFedLLM(Plugin):
    """Weigh clients by a probe's probability s that their LoRA change is malicious.

    client: the mean of 1 - g(s) over a client's rounds (Eqs. 7, 8, 13).
    step: alpha / (alpha + beta), the decayed counts of benign and malicious steps (Eqs. 5, 6).
    shadow: (1 - rho)^eta, rho being the malicious share of a shadow adapter's steps (Eq. 9).

    Step and client factors freeze after `freeze_after` rounds (Eq. 10). A round whose mean
    factor is low is skipped (Eq. 11), and the mean uses examples x factor (Eq. 12). The hardened
    rule takes neither evidence nor a good record on trust: an update that scores `threshold` or
    more gets weight 0 at every level.

    Paper: Safe-FedLLM: Delving into the Safety of Federated Large Language Models.
    """

    probe: Path | InstanceOf[LoraProbe] = Field(description="a file from `fedsafe probe train`")
    level: Literal["step", "client", "shadow"] = Field(
        default="client", description="step and shadow ask clients for evidence"
    )
    rule: Literal["hardened", "paper"] = Field(
        default="hardened", description="paper: believe all evidence, and freeze for good"
    )
    threshold: float = Field(
        default=THRESHOLD, gt=0, le=1, description="tau_cls: malicious from here"
    )
    freeze_after: int | None = Field(default=20, ge=1, description="R_f, in rounds; None: never")
    skip_below: float = Field(default=0.2, ge=0, le=1, description="tau_skip, on the mean factor")
    decay: float = Field(default=0.95, gt=0, le=1, description="gamma, at the step level")
    sharpness: float = Field(default=equations.SHARPNESS, gt=0, description="k, in g(s)")
    suppression: float = Field(default=7.0, gt=0, description="eta, at the shadow level")
    shadow_learning_rate: float | None = Field(
        default=None, gt=0, description="None: the rate that the probe was trained with"
    )

    def model_post_init(self, _: Any, /) -> None:
        _ = self._probe  # a missing or damaged file is an error at set-up

    @cached_property
    def _probe(self) -> LoraProbe:
        return self.probe if isinstance(self.probe, LoraProbe) else LoraProbe.load(self.probe)

    @property
    def needs(self) -> Needs:
        if self.rule == "hardened":
            return Needs(limit=True)
        return Needs(evidence=() if self.level == "client" else (STEPS,), decides_skip=True)

    @hookimpl
    def initial_state(self, global_state: State) -> State | None:
        # An adapter that has learnt something is never overwritten; start_run judges it.
        return self._probe.install(global_state) if is_untrained(global_state) else None

    @hookimpl
    def start_run(self, round: Round, memory: Memory) -> None:
        probe = self._probe
        probe.check_layout(round.global_state)
        # A long run moves far from its start, so a resumed one is checked by what it recorded.
        landmark = features(list(dict(sorted(probe.initial_state.items())).values()), 64)
        if not torch.allclose(memory.run.get("start", landmark + 1), landmark, atol=1e-3):
            probe.check_start(round.global_state)
        memory.run["start"] = landmark
        if round.server.model is not None:
            check_backbone(probe.backbone, round.server.model)
        if unread := probe.uninspected(round.global_state):
            warnings.warn(
                f"safe-fedllm leaves {len(unread)} shared tensors uninspected, such as "
                f"{unread[0]!r}. An attacker can change them unseen: freeze them, or add a "
                "defense that reads the whole update.",
                stacklevel=1,
            )

    @hookimpl
    def instruct_clients(self) -> Values | None:
        if self.level == "client":
            return None
        probe = self._probe
        fitting = MAX_EVIDENCE_BYTES // (4 * self._width)
        instructions: dict[str, Any] = {
            "level": self.level,
            "keys": probe.keys,
            "features": len(probe.weights),
            "width": self._width,
            "max_steps": fitting if self.rule == "paper" else MAX_STEPS,
            "backbone": probe.backbone,
        }
        if self.level == "shadow":
            training = probe.about.get("training", LOCAL_TRAINING)
            instructions |= {
                "start": {key: value for key, value in probe.initial_state.items() if value.any()},
                "learning_rate": self.shadow_learning_rate or training["learning_rate"],
                "max_steps": min(training["steps"], instructions["max_steps"]),
            }
        return instructions

    @staticmethod
    @hookimpl
    def record_training(
        instructions: Values, training: Training
    ) -> AbstractContextManager[Evidence]:
        return recording.record_training({recording.NAME: instructions}, training)

    @hookimpl
    def check_evidence(self, evidence: Evidence) -> str | None:
        steps = evidence.get(STEPS)
        if steps is None or self.level == "client":
            return None
        widths = (self._width, len(self._probe.weights))
        if steps.ndim == 2 and len(steps) and steps.shape[1] in widths:
            return None
        return f"its {STEPS} has shape {tuple(steps.shape)[:4]}, not (steps, {self._width})"

    @hookimpl
    def score_clients(self, round: Round, changes: Changes, memory: Memory) -> Scores:
        probe = self._probe
        spelled = plain_keys(round.global_state)
        read = changes.only(spelled[key] for key in probe.keys)
        # A client that trains in bfloat16 rounds the state that it was sent.
        rounding = read.layout.flatten(round.global_state).norm().item() / 256
        scores = {}
        for index, update in enumerate(changes.updates):
            change = sketch(read.row(index), len(probe.weights))
            steps = None if self.level == "client" else update.evidence.get(STEPS)
            history = memory.clients[update.client_id]
            score = probe.score_rows(change).item()
            if self._is_forged(steps, change, rounding):
                weight, reason = 0.0, "its steps don't end at the update that it sent"
            else:
                weight, reason = self._judge(round.number, score, steps, history)
            scores[update.client_id] = Score(weight, reason, score, self.threshold)
        mean = statistics.fmean(score.weight for score in scores.values())
        if mean < self.skip_below:
            raise SkipRound(f"the mean factor, {mean:.2f}, is below {self.skip_below:g}", scores)
        return scores

    @cached_property
    def _width(self) -> int:
        """Values in a row of evidence: few enough that all rows are smaller than an update."""
        size = len(self._probe.weights)
        if self.rule == "paper":
            return size
        adapter = sum(tensor.numel() for tensor in self._probe.initial_state.values())
        return min(size, sorted([*SKETCH_WIDTHS, adapter // MAX_STEPS])[1])

    def _is_forged(self, steps: Tensor | None, change: Tensor, rounding: float) -> bool:
        if steps is None or self.level != "step" or self.rule == "paper":
            return False
        gap = (unit(steps[-1]) - unit(sketch(change, steps.shape[1]))).norm().item()
        return (gap - 0.02) * change.norm().item() > rounding

    def _judge(
        self, number: int, score: float, steps: Tensor | None, history: dict[str, Any]
    ) -> tuple[float, str]:
        """A client's weight and the reason for it. `score` is that of its update."""
        late = self.level != "shadow" and number > (self.freeze_after or number)
        if late and "frozen" in history:
            weight, reason = history["frozen"], "its factor was frozen"
        elif late and self.rule == "paper":
            return 1.0, "first seen after the freeze, so the paper's rule doesn't judge it"
        else:
            weight, reason = self._factor(score, steps, history)
            if not late:
                history["frozen"] = weight
        if self.rule == "hardened" and score >= self.threshold:
            return 0.0, f"its update is malicious with probability {score:.2f}"
        withheld = steps is None and self.level != "client"
        return weight, reason if weight < FLAG_BELOW or withheld else ""

    def _factor(
        self, score: float, steps: Tensor | None, history: dict[str, Any]
    ) -> tuple[float, str]:
        """The level's security factor, with this round counted into `history`."""
        instant = equations.client_factor(score, self.sharpness)
        if self.level == "client":
            history["rounds"] = history.get("rounds", 0) + 1
            history["total"] = history.get("total", 0.0) + instant
            mean = history["total"] / history["rounds"]
            return mean, f"its update scores {score:.2f}, and its mean factor is {mean:.2f}"

        if steps is not None and self.rule == "hardened":
            # A flood of invented steps would wash out a client's history.
            steps = steps[:: math.ceil(len(steps) / MAX_STEPS)]
        scores = [score] if steps is None else self._probe.score_rows(steps).tolist()
        malicious = sum(value >= self.threshold for value in scores)
        if self.level == "shadow":
            factor = equations.shadow_factor(malicious / len(scores), self.suppression)
        else:
            alpha, beta = history.get("counts", (1.0, 1.0))
            counts = equations.step_counts(
                alpha, beta, len(scores) - malicious, malicious, self.decay
            )
            history["counts"] = list(counts)
            factor = equations.step_factor(*counts)
        if steps is None:
            # Silence never lifts a client above what its last evidence earned.
            factor = min(factor, instant, history.get("earned", 1.0))
            return factor, "it sent no evidence, and is judged on its update"
        history["earned"] = factor
        return factor, (
            f"{malicious} of its {len(scores)} reported steps look malicious, "
            f"and its factor is {factor:.2f}"
        )
