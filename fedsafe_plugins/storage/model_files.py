"""Models as plain safetensors files."""

from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from fedsafe_hooks import ConfigError, FedSafeError, State
from fedsafe_plugins.storage.atomic import write_atomically
from fedsafe_plugins.storage.codec import TREE, unpack


def write_model(path: Path, state: State) -> None:
    """Write a plain safetensors file of a state's tensors."""
    copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in state.items()}
    write_atomically(path, safetensors.torch.save(copies))


def read_model(path: Path) -> dict[str, Tensor]:
    """Read a plain safetensors file, or the model in a run's saved state."""
    try:
        tensors = safetensors.torch.load(data := path.read_bytes())
        return unpack(data)["model"] if TREE in tensors else tensors
    except (OSError, SafetensorError, FedSafeError, KeyError) as error:
        raise ConfigError(f"Can't read the model {path}: {error}. Name an intact one.") from error
