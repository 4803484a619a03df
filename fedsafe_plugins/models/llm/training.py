"""One client's local LoRA training, for simulations on the server."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError
from fedsafe_plugins.models.llm.examples import Example
from fedsafe_plugins.models.llm.model import LanguageModel


@dataclass(frozen=True)
class LocalTraining:
    """What a client does in one round: AdamW from a fresh state, at a constant learning rate."""

    steps: int = 10
    batch_size: int = 4
    learning_rate: float = 1e-3


def lora_config(
    rank: int | None = None,
    alpha: int | None = None,
    target_modules: str | None = None,
    saved: Mapping[str, Any] | None = None,
) -> Any:
    """A `peft.LoraConfig` from the commands' options, which override the `saved` settings."""
    from peft import LoraConfig

    names = (target_modules or "").replace(",", " ").split()
    modules = "all-linear" if names == ["all-linear"] else names
    given = {"r": rank, "lora_alpha": alpha, "target_modules": modules}
    settings = {"r": 8, "lora_alpha": 16, "task_type": "CAUSAL_LM", **(saved or {})}
    settings |= {name: value for name, value in given.items() if value}
    # A saved adapter is marked for inference, which would freeze it.
    return LoraConfig(**settings | {"inference_mode": False})


def add_lora(model: LanguageModel, config: Any, seed: int) -> LanguageModel:
    """Wrap the network in a PEFT adapter whose initialisation depends on `seed` alone."""
    from peft import get_peft_model

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        try:
            network = get_peft_model(model.network, config)
        except ValueError as error:
            raise ConfigError(f"This LoRA configuration doesn't fit the model: {error}") from error
    return replace(model, network=network.train(model.network.training))


def adapter_state(model: LanguageModel) -> dict[str, Tensor]:
    """Return a copy of the adapter's tensors, under the keys that PEFT saves them with."""
    from peft import get_peft_model_state_dict

    state = get_peft_model_state_dict(model.network, save_embedding_layers=False)
    return {key: tensor.detach().clone() for key, tensor in state.items()}


def load_adapter_state(model: LanguageModel, state: Mapping[str, Tensor]) -> None:
    """Copy `state` into the adapter."""
    from peft import set_peft_model_state_dict

    set_peft_model_state_dict(model.network, dict(state))


def train_locally(
    model: LanguageModel,
    start: Mapping[str, Tensor],
    examples: Sequence[Example],
    training: LocalTraining,
    *,
    seed: int,
    on_step: Callable[[int], None] | None = None,
) -> dict[str, Tensor]:
    """Train the adapter from `start` and return its new state.

    `on_step` is called after each optimiser step with its number, from 1. Dropout is left as the
    network's mode has it: off, for one from `load_model`.
    """
    if not examples:
        raise ConfigError("A client has no examples to train on. Give more data or fewer clients.")
    load_adapter_state(model, start)
    trained = [parameter for parameter in model.network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(
        trained, lr=training.learning_rate, weight_decay=0.0, foreach=True
    )
    stream = _epochs(examples, random.Random(seed))
    for step in range(1, training.steps + 1):
        with torch.enable_grad():
            torch.autograd.backward(model.loss(list(islice(stream, training.batch_size))))
        optimizer.step()
        optimizer.zero_grad()
        if on_step is not None:
            on_step(step)
    return adapter_state(model)


def _epochs(examples: Sequence[Example], generator: random.Random) -> Iterator[Example]:
    while True:
        yield from generator.sample(examples, len(examples))
