"""Models that a run can go on from, and telling whether one is this run's."""

from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fedsafe_hooks import ConfigError, Layout, State, Values
from fedsafe_plugins.storage.atomic import write_atomically

LANDMARKS = 16


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Where a resumed run stands."""

    rounds: int
    """How many rounds are done."""
    state: State = field(repr=False)
    server: Values = field(repr=False)
    """What the adapter gave `Guard.commit`, such as its optimiser's state."""


def landmarks(layout: Layout) -> Tensor:
    """A few values of each judged tensor: enough to tell one run's model from another's."""
    pieces = layout.pieces(layout.global_state)
    return torch.cat([x[:: len(x) // LANDMARKS + 1].cpu().double() for x in pieces]).nan_to_num()


def is_among(layout: Layout, known: list[Tensor]) -> bool:
    """Whether a model has one of these landmarks, but for rounding."""
    own = landmarks(layout)
    return any(own.shape == marks.shape and own.allclose(marks, 1e-4, 1e-6) for marks in known)


def fitted(saved: State, layout: Layout, path: Path) -> dict[str, Tensor]:
    """`saved` in the order, dtypes and devices of the run's own model, which it must match."""
    model = layout.global_state
    for key in (*layout.keys, *saved):
        if key not in saved or key not in model or saved[key].shape != model[key].shape:
            raise ConfigError(
                f"{path} holds another model: it differs from this run's at {key!r}. "
                "Build the model as it was, or start afresh."
            )
    return {key: saved[key].to(like, copy=True) for key, like in model.items() if key in saved}


def write_model(path: Path, state: State) -> None:
    """Write a plain safetensors file of a state's tensors."""
    copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in state.items()}
    write_atomically(path, safetensors.torch.save(copies))


def read_model(path: Path) -> dict[str, Tensor]:
    """Read a plain safetensors file."""
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"Can't read the model {path}: {error}. Name an intact one.") from error
