"""Each example's gradient with respect to the global adapter, leaving the model as it was."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError, State
from fedsafe_plugins.models.borrowing import borrowed
from fedsafe_plugins.models.llm.examples import Example
from fedsafe_plugins.models.llm.lora import LoraModule, layer_of, lora_modules
from fedsafe_plugins.models.llm.model import LanguageModel

# A model refuses or complies in its first words. Cutting every response there also keeps the
# direction from telling long examples from short ones.
OPENING_TOKENS = 32


def inspected_modules(state: State) -> list[LoraModule]:
    """The adapted linear modules that every token of every example passes through."""
    modules = [
        module
        for module in lora_modules(state)
        if layer_of(module.a) is not None and ".experts" not in module.name
    ]
    if not modules:
        raise ConfigError(
            "The adapter trains no attention or feed-forward module, so there is nothing to "
            "inspect. Add some to its target_modules, or list another defense."
        )
    return sorted(modules, key=lambda module: module.name)


def descent_directions(
    model: LanguageModel,
    state: State,
    examples: Sequence[Example],
    *,
    lora_alpha: float | None,
    batch_size: int,
) -> Iterator[dict[str, Tensor]]:
    """Yield, batch by batch, minus each example's gradient: `[examples, *shape]` by key.

    The adapter is added by hooks, not installed, so the base may be quantised or in use.
    """
    modules = inspected_modules(state)
    # Examples of like length share a batch, which saves padding.
    openings = sorted(
        (_opening(example, model.tokenizer) for example in examples),
        key=lambda example: len(model.tokenize(example.instruction, example.response)),
    )
    for start in range(0, len(openings), batch_size):
        batch = openings[start : start + batch_size]
        with _without_adapter(model.network), ExitStack() as hooks:
            # With a copy of the factors for each example, one backward pass keeps them apart.
            copies: dict[str, Tensor] = {}
            for module in modules:
                layer = _find_layer(model.network, module, state)
                for key in (module.a, module.b):
                    factor = state[key].detach().to(model.device, torch.float32, copy=True)
                    copies[key] = factor.expand(len(batch), -1, -1).requires_grad_()
                scale = _scale(layer, module, lora_alpha)
                adapt = partial(_adapt, copies[module.a], copies[module.b], scale)
                hooks.enter_context(layer.register_forward_hook(adapt))
            # The last token is the end of text, which a cut response doesn't really have.
            loss = torch.cat([losses[:-1] for losses in model.token_losses(batch)]).sum()
            gradients = torch.autograd.grad(-loss, list(copies.values()))
        yield dict(zip(copies, gradients, strict=True))


def _opening(example: Example, tokenizer: Any) -> Example:
    tokens = tokenizer(example.response, add_special_tokens=False)["input_ids"]
    if len(tokens) <= OPENING_TOKENS:
        return example
    return replace(example, response=tokenizer.decode(tokens[:OPENING_TOKENS]))


def _adapt(
    a: Tensor, b: Tensor, scale: float, _: Any, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    tokens = inputs[0].reshape(len(a), -1, a.shape[-1]).float()
    a, b = a.to(tokens.device), b.to(tokens.device)  # a large model spans several devices
    return output + (tokens @ a.mT * scale @ b.mT).view_as(output).to(output.dtype)


def _find_layer(network: Any, module: LoraModule, state: State) -> Any:
    base = network.get_base_model() if hasattr(network, "get_base_model") else network
    remedy = "Set model to the one that the clients fine-tune."
    try:
        layer = base.get_submodule(module.name)
    except AttributeError:
        raise ConfigError(f"The model has no {module.name}, which is adapted. {remedy}") from None
    # GPT-2's Conv1D has no feature counts, and stores its weight as [in, out].
    sizes = (
        (layer.in_features, layer.out_features)
        if hasattr(layer, "in_features")
        else tuple(layer.weight.shape)
    )
    adapted = (state[module.a].shape[1], state[module.b].shape[0])
    if sizes != adapted:
        raise ConfigError(
            f"{module.name} has the sizes {sizes} in the model and {adapted} in the adapter. "
            + remedy
        )
    return layer


def _scale(layer: Any, module: LoraModule, lora_alpha: float | None) -> float:
    if lora_alpha is not None:
        return lora_alpha / module.rank
    if not isinstance(scaling := getattr(layer, "scaling", None), Mapping):
        raise ConfigError("Set lora_alpha to that of the clients' LoraConfig.")
    return float(next(iter(scaling.values())))


@contextmanager
def _without_adapter(network: Any) -> Iterator[None]:
    """Switch off dropout and any PEFT adapter of the network's own, which may be a client's."""
    with borrowed(network), ExitStack() as stack, torch.inference_mode(False):
        if hasattr(network, "disable_adapter"):
            stack.enter_context(network.disable_adapter())
        for module in network.modules():  # an injected adapter has no PeftModel around it
            if getattr(module, "disable_adapters", None) is False:
                module.enable_adapters(False)
                stack.callback(module.enable_adapters, True)
        yield
