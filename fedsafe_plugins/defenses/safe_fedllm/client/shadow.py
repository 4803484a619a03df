"""On a client: a second adapter that learns the client's data from a fixed start."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError, Values
from fedsafe_plugins.defenses.safe_fedllm.client.steps import StepLog, trained_parameters
from fedsafe_plugins.models.borrowing import borrowed
from fedsafe_plugins.models.llm.lora import factor_of

ADAPTER = "fedsafe_shadow"
_INPUTS = ("input_ids", "attention_mask", "position_ids", "labels")


class ShadowBranch:
    """Keeps the batches of the real training's first steps, and learns them when that is over.

    The two adapters never train at once, so the real one is undisturbed and the activations of
    only one are in memory. `batches` serves where the model is never called with `labels`.
    """

    def __init__(
        self,
        instructions: Values,
        model: torch.nn.Module,
        batches: Iterable[Any] | None = None,
        loss: Callable[[Any], Tensor] | None = None,
    ) -> None:
        self._model = _peft_model(model)
        self._instructions = instructions
        self._batches = batches
        self._loss = loss
        self._seen: list[list[Any]] = [[]]

    def watch(self) -> torch.utils.hooks.RemovableHandle:
        """Start keeping batches, until the handle is removed."""
        return self._model.register_forward_pre_hook(self._keep, with_kwargs=True)

    def step(self) -> None:
        """Note that the real optimiser has stepped."""
        if len(self._seen) <= self._instructions["max_steps"]:
            self._seen.append([])

    def finish(self) -> dict[str, Tensor]:
        """Train the shadow adapter and return its steps. The model ends as it began."""
        with _shadow_adapter(self._model, self._instructions["start"]) as parameters:
            log = StepLog(self._instructions, self._model)
            rate = self._instructions["learning_rate"]
            optimizer = torch.optim.AdamW(parameters, lr=rate, weight_decay=0.0)
            for batches in self._batches_by_step():
                for batch in batches:
                    torch.autograd.backward((self._loss or self._language_loss)(batch))
                optimizer.step()
                optimizer.zero_grad()
                log.step()
            return log.finish()

    def _keep(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wanted = self._loss is None and len(self._seen) <= self._instructions["max_steps"]
        if wanted and torch.is_grad_enabled() and kwargs.get("labels") is not None:
            inputs = {**dict(zip(_INPUTS[:2], args, strict=False)), **kwargs}
            if inputs.get("input_ids") is not None:
                self._seen[-1].append({k: v.clone() for k, v in _token_inputs(inputs).items()})

    def _batches_by_step(self) -> list[list[Any]]:
        steps = [batches for batches in self._seen if batches]
        if not steps and self._batches is not None:
            steps = [[batch] for batch in islice(self._batches, self._instructions["max_steps"])]
        if not steps:
            raise ConfigError(
                "The shadow branch saw no training data. Call the model with input_ids and "
                "labels, or give the recorder the batches."
            )
        return steps

    def _language_loss(self, batch: object) -> Tensor:
        inputs = _token_inputs(batch) if isinstance(batch, Mapping) else {}
        if not {"input_ids", "labels"} <= inputs.keys():
            raise ConfigError(
                "The shadow branch needs batches with input_ids and labels. For others, "
                "give record_loop a function `loss(batch)`."
            )
        device = self._model.get_input_embeddings().weight.device
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        loss: Tensor = self._model(**inputs, use_cache=False).loss
        return loss


def _token_inputs(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """A batch's tensors. Of preference pairs, the chosen side: probes learn supervised tuning."""
    inputs = {name: batch.get(name, batch.get(f"chosen_{name}")) for name in _INPUTS}
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}


def _peft_model(model: torch.nn.Module) -> Any:
    from peft import PeftModel

    for module in model.modules():
        if isinstance(module, PeftModel):
            return module
    raise ConfigError(
        "The shadow level needs a model from peft.get_peft_model. Or use level: step."
    )


@contextmanager
def _shadow_adapter(model: Any, start: Mapping[str, Tensor]) -> Iterator[list[Tensor]]:
    """Make a second adapter the active one, then undo that and every side effect."""
    real = model.active_adapter
    trained = trained_parameters(model)
    config = copy.deepcopy(model.peft_config[real])
    # Some initialisations, and trained biases, would write to the base model.
    config.init_lora_weights, config.bias = True, "none"
    config.modules_to_save, config.lora_dropout = None, 0.0
    with borrowed(model), torch.enable_grad():
        model.add_adapter(ADAPTER, config)
        try:
            model.set_adapter(ADAPTER)
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(ADAPTER in name and "lora_" in name)
            shadow = trained_parameters(model)
            for key, parameter in shadow.items():
                if factor_of(key):
                    value = start.get(key, torch.zeros_like(parameter))
                    parameter.data = value.to(trained.get(key, parameter), copy=True)
            model.train()  # or gradient checkpointing is off
            yield list(shadow.values())
        finally:
            model.set_adapter(real)
            model.delete_adapter(ADAPTER)
