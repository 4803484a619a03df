"""On a client: how the B matrices moved, step by step."""

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError, Values
from fedsafe_plugins.defenses.safe_fedllm.features import features, sketch
from fedsafe_plugins.models.llm.lora import by_plain_key

STEPS = "safe-fedllm.steps"


def trained_parameters(model: torch.nn.Module) -> dict[str, Tensor]:
    """The adapter that is being trained, by plain key."""
    return by_plain_key({name: p for name, p in model.named_parameters() if p.requires_grad})


class StepLog:
    """Eq. 1 after each optimiser step, for the adapter that is trainable now.

    Past `max_steps`, an evenly spaced sample of the steps is kept.
    """

    def __init__(self, instructions: Values, model: torch.nn.Module) -> None:
        trained = trained_parameters(model)
        if missing := [key for key in instructions["keys"] if key not in trained]:
            raise ConfigError(
                f"The server's probe reads {missing[0]!r}, which this model doesn't train. "
                "Record on the PEFT model, with the server's LoRA configuration."
            )
        self._matrices = [trained[key] for key in instructions["keys"]]
        self._instructions = instructions
        self._start = self._position()
        self._rows: list[Tensor] = []
        self._steps = 0
        self._stride = 1

    def step(self) -> None:
        """Note that the optimiser has stepped."""
        self._steps += 1
        if len(self._rows) >= self._instructions["max_steps"]:
            self._rows = self._rows[1::2]
            self._stride *= 2
        if self._steps % self._stride == 0:
            self._rows.append(self._change())

    def finish(self) -> dict[str, Tensor]:
        """The evidence. Its last row is read now, after whatever followed the last step."""
        earlier = self._rows if self._steps % self._stride else self._rows[:-1]
        rows = torch.stack([*earlier, self._change()])
        if not (self._steps or rows.any()):
            return {}  # it saw no training, and a row of zeros would contradict the update
        sketched = self._instructions["width"] < self._instructions["features"]
        return {STEPS: rows.to("cpu", torch.bfloat16 if sketched else torch.float32)}

    def _change(self) -> Tensor:
        position = self._position()
        return position - self._start.to(position.device)

    def _position(self) -> Tensor:
        # Sketches are linear, so the start needn't be kept whole.
        vector = features(self._matrices, self._instructions["features"])
        return sketch(vector, self._instructions["width"])
