"""Using somebody else's model, and leaving it as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from fedsafe_hooks import State
from fedsafe_plugins.models.state import model_keys


@contextmanager
def borrowed(model: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Put a model in eval mode. Its modes, its frozen flags and torch's random state come back.

    A shuffling loader or dropout would otherwise shift the training that follows in this process.
    """
    modes = {module: module.training for module in model.modules()}
    flags = {parameter: parameter.requires_grad for parameter in model.parameters()}
    gpus = list({parameter.device for parameter in flags if parameter.is_cuda})
    with torch.random.fork_rng(gpus):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
        try:
            model.eval()
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode
            for parameter, flag in flags.items():
                parameter.requires_grad_(flag)


@contextmanager
def on_device(model: nn.Module | None, device: torch.device | str | None) -> Iterator[None]:
    """Move a model that its toolkit parks on the CPU to the device on which it trains, and back."""
    parked = model and device and torch.device(device).type != "cpu"
    if not (model and parked and all(parameter.is_cpu for parameter in model.parameters())):
        yield
        return
    try:
        model.to(device)
        yield
    finally:
        model.to("cpu")


@contextmanager
def holding(model: nn.Module, state: State, seed: int | None = None) -> Iterator[dict[str, Tensor]]:
    """Borrow a model with `state` loaded into it. Yields its live tensors, by the state's keys."""
    own = model.state_dict(keep_vars=True)
    live = {key: own[name] for key, name in model_keys(state, own).items()}
    with borrowed(model, seed), ExitStack() as undo:
        # Training moves buffers too, whether they are shared or not.
        for tensor in {*live.values(), *model.buffers()}:
            undo.callback(tensor.data.copy_, tensor.detach().clone())
        for key, tensor in live.items():
            tensor.data.copy_(state[key])
        yield live
