"""On a client: gathering evidence from a `transformers.Trainer`."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import TrainerCallback

from fedsafe_hooks import Values
from fedsafe_plugins.defenses.safe_fedllm.client.recording import recorder


class EvidenceCallback(TrainerCallback):  # type: ignore[misc]
    """Records what `Guard.instructions` asks for. Send `evidence` with the update.

    Add it last, so that it sees what other callbacks do to the weights after a step.
    """

    def __init__(self, instructions: Values) -> None:
        self.evidence: dict[str, Tensor] = {}
        self._instructions = instructions
        self._stack = ExitStack()

    def on_train_begin(self, *_: Any, model: Any, train_dataloader: Any, **__: Any) -> None:
        self._step = self._stack.enter_context(
            recorder(self._instructions, model, self.evidence, train_dataloader)
        )

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._step()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._stack.close()

    def abandon(self) -> None:
        """Let go of the model after training has failed, without gathering anything."""
        self._stack.__exit__(GeneratorExit, GeneratorExit(), None)
