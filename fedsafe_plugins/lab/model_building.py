"""Building a task's model: one of the lab's or the user's own, with saved weights or an adapter."""

import pkgutil
from pathlib import Path

import torch
from torch import nn

from fedsafe_hooks import ConfigError
from fedsafe_hooks.errors import unknown_name
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.lab.networks import NETWORKS
from fedsafe_plugins.lab.setting import Setting
from fedsafe_plugins.lab.tasks import Task
from fedsafe_plugins.lab.training import outputs_of, seeded
from fedsafe_plugins.models.state import model_keys
from fedsafe_plugins.storage.model_files import read_model


def build_model(setting: Setting, task: Task, seed: int, folder: Path) -> nn.Module:
    """The model as it is before any training, checked against the task's examples."""
    shape = tuple(task.train[0].shape[1:])
    with seeded(seed):
        if setting.model in NETWORKS:
            model = NETWORKS[setting.model](shape, task.classes, setting.width)
        else:
            model = _users_model(setting.model, shape, task.classes)
        _check(model, setting.model, task)
    if setting.start_from:
        _load(model, folder / setting.start_from)
    return model


def add_adapter(model: nn.Module, rank: int, seed: int) -> nn.Module:
    """Freeze a model, and give each linear layer a LoRA adapter. The last one trains in full."""
    from peft import LoraConfig, inject_adapter_in_model

    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    if len(linear) < 2:
        raise ConfigError("`lora` needs a model with a linear layer below its last one.")
    with seeded(seed):
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=linear[:-1])
        model = inject_adapter_in_model(config, model)
    model.get_submodule(linear[-1]).requires_grad_()
    return model


def _users_model(path: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    if ":" not in path:
        raise ConfigError(
            f"{unknown_name('model', path, NETWORKS)} For your own, write my.module:build."
        )
    try:
        model = pkgutil.resolve_name(path)(shape, classes)
    except Exception as error:
        raise ConfigError(
            f"Can't build the model {path}: {type(error).__name__}: {error}. It must be importable "
            f"from the current folder or the grid's, and is called as build({shape}, {classes})."
        ) from error
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{path} returned a {type(model).__name__}. Return a torch module.")
    return model


def _load(model: nn.Module, path: Path) -> None:
    if path.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise ConfigError(
            f"start_from: {path.name} is a pickle, which could run code. Save the weights with "
            "safetensors.torch.save_file(model.state_dict(), 'weights.safetensors')."
        )
    saved = read_model(path)
    try:
        keys = model_keys(saved, model.state_dict())
    except ConfigError as error:
        raise ConfigError(
            f"start_from: {error} Name weights of this model, with the same names and shapes. "
            "Leave a layer out of the file to train it from scratch."
        ) from None
    model.load_state_dict({keys[key]: tensor for key, tensor in saved.items()}, strict=False)


def _check(model: nn.Module, name: str, task: Task) -> None:
    """Run the model once, which also gives lazy layers their weights."""
    inputs = task.train[0][:16]
    try:
        outputs = outputs_of(model, inputs)
    except Exception as error:
        raise ConfigError(
            f"The model {name} fails on a batch of shape {tuple(inputs.shape)} and type "
            f"{inputs.dtype}: {error}. It must take such a batch, and return one tensor of logits. "
            "For word ids, set `tokens`."
        ) from error
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError(f"The model {name} has nothing to train. Leave some parameters unfrozen.")
    if not task.regression and isinstance([*model.modules()][-1], nn.Sigmoid | nn.Softmax):
        logger.warning("fedsafe: %s seems to return probabilities, and the lab needs logits", name)
    widths = {task.classes, 1} if task.classes == 2 else {task.classes}
    if outputs.shape not in [torch.Size([len(inputs), width]) for width in widths]:
        raise ConfigError(
            f"The model {name} gives outputs of shape {tuple(outputs.shape[1:])} for one example, "
            f"and the task needs ({task.classes},). Size its last layer by `classes`."
        )
