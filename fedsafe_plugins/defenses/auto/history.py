"""What each signal measured of the latest accepted replies, by the signal's name.

An entry is [replies, 2, parts], oldest first: the values, and the same less their round's median.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError, Memory

REMEMBERED = 48
ANOTHER_MODEL = "its history is of another model. Use a new guard for a new model."


def recall(memory: Memory, widths: Mapping[str, int]) -> tuple[Tensor, Tensor]:
    """These signals' entries side by side, and how many replies each column holds.

    A signal that joined the run late has NaN for the replies that came before it.
    """
    if "past" in memory.run:
        memory.run["history"] = _split_by_name(memory.run.pop("past"))
    history, entries = memory.run.setdefault("history", {}), []
    for name, width in widths.items():
        entries.append(history.setdefault(name, torch.empty(0, 2, width, dtype=torch.float64)))
        if entries[-1].shape[2] != width:
            raise ConfigError(ANOTHER_MODEL)
    rows = max(map(len, entries))
    past = torch.full((rows, 2, sum(widths.values())), torch.nan, dtype=torch.float64)
    for columns, entry in zip(past.split([*widths.values()], dim=2), entries, strict=True):
        columns[rows - len(entry) :] = entry
    counts = [len(entry) for entry in entries for _ in range(entry.shape[2])]
    return past, torch.tensor(counts, dtype=torch.float64)


def extend(memory: Memory, widths: Mapping[str, int], accepted: Tensor) -> None:
    """Add replies, laid out as `recall` returns them. Other signals' entries stay as they are."""
    history = memory.run["history"]
    for name, new in zip(widths, accepted.split([*widths.values()], dim=2), strict=True):
        history[name] = torch.cat([history[name], new])[-REMEMBERED:]


def _split_by_name(past: Tensor) -> dict[str, Tensor]:
    """Release 0.1.0 saved one tensor. Its first four signals had a column per group of layers."""
    of_classes = ["class_boost", "class_pull", "deviance"] if past.shape[2] % 4 == 0 else []
    groups = (past.shape[2] - 1 - len(of_classes)) // 4
    names = ["size", "opposition", "shrinkage", "similarity", "reversal", *of_classes]
    return dict(zip(names, past.split([groups] * 4 + [1] * len(names[4:]), dim=2), strict=True))
