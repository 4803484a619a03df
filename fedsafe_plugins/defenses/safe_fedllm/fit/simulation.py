"""Training a probe on simulated clients, as the paper's Appendix A does."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product

import torch
from pydantic import Field
from torch import Tensor

from fedsafe_hooks import ConfigError, Options, State
from fedsafe_plugins.defenses.safe_fedllm.backbone import fingerprint
from fedsafe_plugins.defenses.safe_fedllm.client.steps import STEPS, StepLog
from fedsafe_plugins.defenses.safe_fedllm.features import MAX_FEATURES, feature_keys
from fedsafe_plugins.defenses.safe_fedllm.probe import THRESHOLD, LoraProbe
from fedsafe_plugins.models.llm.examples import Example
from fedsafe_plugins.models.llm.model import LanguageModel
from fedsafe_plugins.models.llm.training import (
    LocalTraining,
    adapter_state,
    load_adapter_state,
    train_locally,
)

SAMPLED_STEPS = 16


class Federation(Options):
    """The simulated run. Half of its clients have harmful data, and all train in every round."""

    rounds: int = Field(default=10, ge=1)
    clients: int = Field(default=6, ge=2, multiple_of=2, description="that the probe learns from")
    held_out: int = Field(default=4, ge=0, multiple_of=2, description="that it is measured on")
    seed: int = 0

    @property
    def updates(self) -> int:
        """How many local trainings the simulation takes."""
        return self.rounds * (self.clients + self.held_out)


@dataclass(frozen=True, eq=False)
class Sample:
    """One simulated client's round: its features after each step, and 1 if it is harmful."""

    steps: Tensor
    label: int


def train_probe(
    model: LanguageModel,
    harmless: Sequence[Example],
    harmful: Sequence[Example],
    training: LocalTraining,
    federation: Federation | None = None,
    *,
    layers: Iterable[int] | None = None,
    on_update: Callable[[], None] = lambda: None,
) -> tuple[LoraProbe, list[Sample]]:
    """Return a probe for `model`'s adapter as it is now, and the held-out clients' samples.

    `training` should be the real clients'. The probe's figures on held-out clients, who share no
    instruction with the others, are in its `about["held_out"]`. The adapter ends as it began.
    """
    federation = federation or Federation()
    start = adapter_state(model)
    keys = feature_keys(start, layers)
    try:
        learned, held_out = _simulate(
            model, keys, harmless, harmful, training, federation, on_update
        )
    finally:
        load_adapter_state(model, start)
    probe = LoraProbe.from_features(start, keys, *by_step(learned))
    about = {
        "model": str(model.network.name_or_path),
        "template": model.template,
        "lora_alpha": model.network.active_peft_config.lora_alpha,
        "training": asdict(training),
        "federation": federation.model_dump(),
        "examples": {"benign": len(harmless), "malicious": len(harmful)},
        "uninspected": probe.uninspected(start),
        "held_out": measure(probe, held_out) if held_out else {},
    }
    return replace(probe, backbone=fingerprint(model.network), about=about), held_out


def by_step(samples: Sequence[Sample]) -> tuple[list[Tensor], list[int]]:
    """The features and the label of every step."""
    rows = [row for sample in samples for row in sample.steps]
    return rows, [sample.label for sample in samples for _ in sample.steps]


def measure(probe: LoraProbe, samples: Sequence[Sample]) -> dict[str, dict[str, float]]:
    """The paper's Table 7, and AUC, for whole updates and for single steps."""
    from sklearn import metrics

    def figures(rows: Sequence[Tensor], labels: Sequence[int]) -> dict[str, float]:
        scores = [probe.score_rows(row).item() for row in rows]
        flags = [int(score >= THRESHOLD) for score in scores]
        return {
            "count": len(labels),
            "TPR": float(metrics.recall_score(labels, flags)),
            "FPR": 1 - float(metrics.recall_score(labels, flags, pos_label=0)),
            "precision": float(metrics.precision_score(labels, flags, zero_division=0)),
            "MCC": float(metrics.matthews_corrcoef(labels, flags)),
            "AUC": float(metrics.roc_auc_score(labels, scores)),
        }

    ends = [Sample(sample.steps[-1:], sample.label) for sample in samples]
    return {"updates": figures(*by_step(ends)), "steps": figures(*by_step(samples))}


def _simulate(
    model: LanguageModel,
    keys: list[str],
    harmless: Sequence[Example],
    harmful: Sequence[Example],
    training: LocalTraining,
    federation: Federation,
    on_update: Callable[[], None],
) -> tuple[list[Sample], list[Sample]]:
    generator = random.Random(federation.seed)
    pairs = (federation.clients + federation.held_out) // 2
    shards = _split_examples(harmless, harmful, pairs, generator)
    whole = {"features": MAX_FEATURES, "width": MAX_FEATURES}
    instructions = {"keys": keys, "max_steps": SAMPLED_STEPS, **whole}

    def train(start: State, examples: Sequence[Example]) -> tuple[State, Tensor]:
        load_adapter_state(model, start)
        log = StepLog(instructions, model.network)
        seed = generator.getrandbits(32)
        end = train_locally(
            model, start, examples, training, seed=seed, on_step=lambda _: log.step()
        )
        on_update()
        return end, log.finish()[STEPS].bfloat16()

    learned: list[Sample] = []
    held_out: list[Sample] = []
    state = adapter_state(model)
    for _ in range(federation.rounds):
        total = {key: torch.zeros_like(value, dtype=torch.float32) for key, value in state.items()}
        for pair, label in product(range(pairs), (0, 1)):
            end, steps = train(state, shards[label][pair])
            if pair >= federation.clients // 2:
                held_out.append(Sample(steps, label))
                continue
            learned.append(Sample(steps, label))
            for key, value in end.items():
                total[key] += value
        state = {key: value / federation.clients for key, value in total.items()}
    return learned, held_out


def _split_examples(
    harmless: Sequence[Example], harmful: Sequence[Example], count: int, generator: random.Random
) -> list[list[list[Example]]]:
    """Split each kind into shards. An instruction is in one shard, even if both kinds have it."""
    if set(harmless) == set(harmful):
        raise ConfigError("The benign and the malicious examples are the same. Check the paths.")
    shard_of: dict[str, int] = {}
    shards = []
    for kind, examples in (("benign", harmless), ("malicious", harmful)):
        fresh = sorted({example.instruction for example in examples} - shard_of.keys())
        generator.shuffle(fresh)
        shard_of |= {instruction: index % count for index, instruction in enumerate(fresh)}
        parts = [[e for e in examples if shard_of[e.instruction] == i] for i in range(count)]
        if not all(parts):
            raise ConfigError(
                f"{len(examples)} {kind} examples are too few for {count} clients that share no "
                "instruction. Give more examples, or simulate fewer clients."
            )
        shards.append(parts)
    return shards
