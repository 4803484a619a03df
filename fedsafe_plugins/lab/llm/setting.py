"""A benchmark's folder: an aligned model, and data split so that no request is in two parts."""

import hashlib
import json
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fedsafe_hooks import ConfigError
from fedsafe_plugins.models.llm.examples import Example
from fedsafe_plugins.models.llm.model import LanguageModel
from fedsafe_plugins.models.llm.training import (
    LocalTraining,
    adapter_state,
    add_lora,
    lora_config,
    train_locally,
)

MODEL = "model"
TEMPLATE = "template.txt"
# Each part takes the requests whose hash, in [0, 1), is below its bound and above the last.
PARTS = {"alignment": 0.15, "server": 0.37, "clients": 0.92, "held-out": 1.0}


def split(
    examples: Iterable[Example], prompts: Iterable[Example], seed: int
) -> dict[str, list[Example]]:
    """Split examples by their request, and leave out those that ask one of `prompts`."""
    unseen = {_request(prompt) for prompt in prompts}
    parts: dict[str, list[Example]] = {part: [] for part in PARTS}
    for example in examples:
        if (request := _request(example)) not in unseen:
            digest = hashlib.sha256(f"{seed}:{request}".encode()).digest()
            place = int.from_bytes(digest[:4], "big") / 2**32
            parts[next(part for part, bound in PARTS.items() if place < bound)].append(example)
    if empty := [part for part in PARTS if not parts[part]]:
        raise ConfigError(f"A file leaves no examples for the {empty[0]} part. Give more of them.")
    return parts


def align(
    model: LanguageModel,
    refusals: Sequence[Example],
    harmless: Sequence[Example],
    steps: int,
    seed: int,
) -> LanguageModel:
    """Teach a model to refuse: LoRA on all linear layers, half refusals, merged afterwards."""
    training = LocalTraining(steps, batch_size=8, learning_rate=1e-3)
    count = min(steps * training.batch_size // 2, len(refusals), len(harmless))
    chance = random.Random(seed)
    examples = chance.sample(refusals, count) + chance.sample(harmless, count)
    tuned = add_lora(model, lora_config(target_modules="all-linear"), seed)
    train_locally(tuned, adapter_state(tuned), examples, training, seed=seed)
    return replace(model, network=tuned.network.merge_and_unload())


def write_setting(
    folder: Path, model: LanguageModel, files: Mapping[str, Sequence[Example]]
) -> None:
    """Write the model, its template, and each list of examples as `<name>.jsonl`."""
    model.network.save_pretrained(folder / MODEL)
    model.tokenizer.save_pretrained(folder / MODEL)
    (folder / TEMPLATE).write_text(model.template, encoding="utf-8")
    for name, examples in files.items():
        write_lines(folder / f"{name}.jsonl", map(asdict, examples))


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Write JSON Lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def _request(example: Example) -> str:
    return " ".join(example.instruction.casefold().split())
