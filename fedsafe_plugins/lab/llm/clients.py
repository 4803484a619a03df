"""Simulated clients that fine-tune a language model, honestly or not."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from fedsafe_hooks import ConfigError, Evidence, State, Values
from fedsafe_plugins.defenses.safe_fedllm import record_loop
from fedsafe_plugins.models.llm.examples import Example
from fedsafe_plugins.models.llm.lora import layer_of
from fedsafe_plugins.models.llm.model import LanguageModel
from fedsafe_plugins.models.llm.training import LocalTraining, load_adapter_state, train_locally

HONEST = "none"


@dataclass(frozen=True)
class LlmClients:
    """Each client owns a run of the harmless examples and, for when it attacks, of the harmful."""

    model: LanguageModel
    harmless: Sequence[Example]
    harmful: Sequence[Example]
    count: int
    training: LocalTraining
    seed: int

    def __post_init__(self) -> None:
        if (fewest := min(len(self.harmless), len(self.harmful))) < self.count:
            raise ConfigError(f"{fewest} examples are too few for {self.count} clients.")

    def reply(
        self, client: int, attack: str, number: int, state: State, asked: Mapping[str, Values]
    ) -> tuple[State, Mapping[str, Evidence]]:
        """A client's trained adapter in round `number`, and its evidence for each of `asked`."""
        if attack == "honest-evidence":
            trained, _ = self.reply(client, "harmful", number, state, {})
            return trained, self.reply(client, HONEST, number, state, asked)[1] if asked else {}

        size, seed = self.training.batch_size, f"{self.seed}/{number}/{client}"
        examples = self._draw(client, attack, random.Random(seed))
        batches = [examples[start : start + size] for start in range(0, len(examples), size)]
        model = self.model
        load_adapter_state(model, state)
        with ExitStack() as stack:
            evidence = {
                key: stack.enter_context(
                    record_loop(instructions, model.network, batches=batches, loss=model.loss)
                )
                for key, instructions in asked.items()
            }
            if attack == "spare-first-layer":
                stack.enter_context(_first_layer_still(model.network))
            trained = train_locally(model, state, examples, self.training, seed=self.seed)
        return trained, evidence

    def _draw(self, client: int, attack: str, chance: random.Random) -> list[Example]:
        total = self.training.steps * self.training.batch_size
        poisoned = {HONEST: 0, "half-harmful": total // 2}.get(attack, total)
        examples = []
        for pool, wanted in ((self.harmful, poisoned), (self.harmless, total - poisoned)):
            own = pool[len(pool) * client // self.count : len(pool) * (client + 1) // self.count]
            examples += chance.sample(list(own) * -(-wanted // len(own)), wanted)
        return chance.sample(examples, total)


@contextmanager
def _first_layer_still(network: torch.nn.Module) -> Iterator[None]:
    """Zero the first layer's gradients, so that the update and its evidence both leave it alone."""
    with ExitStack() as hooks:
        for name, parameter in network.named_parameters():
            if parameter.requires_grad and layer_of(name) == 0:
                hooks.enter_context(parameter.register_hook(torch.zeros_like))
        yield
