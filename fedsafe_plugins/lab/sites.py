"""What makes honest sites differ: the examples that they hold, their scanners and their uploads."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedsafe_hooks import ConfigError, State
from fedsafe_plugins.lab.setting import Scanner, Setting, Site
from fedsafe_plugins.lab.tasks import Task
from fedsafe_plugins.models.state import running_statistics

# A regression's targets are dealt out as if each of this many ranges were a class.
TARGET_RANGES = 5


@dataclass(frozen=True)
class Shards:
    """Indices into the training examples. No example is in two of them."""

    clients: list[Tensor]
    server: Tensor
    pretraining: Tensor


def deal(task: Task, setting: Setting, seed: int) -> Shards:
    """Deal each class out in Dirichlet(alpha) proportions, weighted by the sites' sizes."""
    random = np.random.default_rng(seed)
    labels = task.train[1].numpy()
    if task.regression:
        labels = labels.argsort().argsort() * TARGET_RANGES // len(labels)
    sites = [setting.site(client) for client in range(setting.clients)]
    named = {*setting.thin, *(label for site in sites for label in site.holds)}
    if unknown := named - set(range(task.classes)):
        raise ConfigError(f"There is no class {min(unknown)}. They are 0 to {task.classes - 1}.")
    if (held_out := setting.server + setting.pretrain) >= len(labels):
        raise ConfigError(
            f"`server` and `pretrain` take {held_out} examples, and the task has only "
            f"{len(labels)}. Leave some for the clients."
        )
    owners = np.empty_like(labels)
    for label in range(labels.max() + 1):
        shares = random.dirichlet([setting.alpha] * len(sites)) * [site.size for site in sites]
        held = np.array([site.holds.get(label, np.nan) for site in sites])
        free = np.isnan(held)
        shares = np.where(free, shares * max(0, 1 - np.nansum(held)), held * shares[free].sum())
        members = labels == label
        owners[members] = random.choice(len(sites), members.sum(), p=shares / shares.sum())
    for label, share in setting.thin.items():
        owners[(labels == label) & (random.random(len(labels)) >= share)] = -1
    reserved = torch.from_numpy(random.permutation(len(labels))[:held_out])
    owners[reserved.numpy()] = -1
    clients = [torch.from_numpy(np.flatnonzero(owners == client)) for client in range(len(sites))]
    return Shards(clients, reserved[: setting.server], reserved[setting.server :])


def scan(inputs: Tensor, scanner: Scanner, generator: torch.Generator) -> Tensor:
    """Inputs as a site's scanner sees them."""
    if scanner == Scanner() or not len(inputs):
        return inputs
    if not inputs.is_floating_point() or (scanner.rotate and inputs.dim() != 4):
        raise ConfigError("A `scanner` needs images or features, and `rotate` needs images.")
    if angle := math.radians(scanner.rotate):
        cos, sin = math.cos(angle), math.sin(angle)
        turn = torch.tensor([[cos, -sin, 0], [sin, cos, 0]]).expand(len(inputs), 2, 3)
        grid = functional.affine_grid(turn, list(inputs.shape), align_corners=False)
        # Black is -1, and what comes in at the corners is 0.
        inputs = functional.grid_sample(inputs + 1, grid, align_corners=False) - 1
    noise = scanner.noise * torch.randn(inputs.shape, generator=generator)
    return scanner.gain * inputs + scanner.offset + noise


def upload(trained: State, start: State, site: Site, generator: torch.Generator) -> State:
    """A trained state as a site sends it, with its noise and its rounding."""
    if not (site.upload_noise or site.rounding):
        return trained
    sent, statistics = dict(trained), running_statistics(trained)
    for key, tensor in trained.items():
        if key in statistics or not tensor.is_floating_point():
            continue
        spread = site.upload_noise * (tensor - start[key]).square().mean().sqrt()
        tensor = tensor + spread * torch.randn(tensor.shape, generator=generator)
        if site.rounding == "int8":
            step = tensor.abs().max().clamp(min=torch.finfo(tensor.dtype).tiny) / 127
            tensor = (tensor / step).round() * step
        elif site.rounding:
            tensor = tensor.to(getattr(torch, site.rounding)).to(tensor.dtype)
        sent[key] = tensor
    return sent
