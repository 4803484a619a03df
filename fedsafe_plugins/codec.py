"""Tensors and JSON values as safetensors bytes: for the wire and for disk, never pickle."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedsafe_hooks import FedSafeError, Values

_TREE = "json"
_TENSOR = "$tensor"


def pack(values: Values) -> bytes:
    """Encode nested dicts and lists of tensors and JSON values. Tuples come back as lists."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: object) -> dict[str, str]:
        if not isinstance(tensor, Tensor):
            raise FedSafeError(
                f"Can't store a {type(tensor).__name__}: use tensors and JSON values."
            )
        name = str(len(tensors))
        # A copy, as safetensors refuses tensors that share memory.
        tensors[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {_TENSOR: name}

    tree = json.dumps(dict(values), default=set_aside).encode()
    tensors[_TREE] = torch.frombuffer(bytearray(tree), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def unpack(data: bytes) -> dict[str, Any]:
    """Decode what `pack` made. Anything else, from however hostile a source, is a FedSafeError."""
    try:
        tensors = safetensors.torch.load(data)

        def put_back(node: dict[str, Any]) -> object:
            return tensors.pop(node[_TENSOR]) if node.keys() == {_TENSOR} else node

        return dict(json.loads(tensors.pop(_TREE).numpy().tobytes(), object_hook=put_back))
    except Exception as error:
        raise FedSafeError(f"the data is cut off or damaged ({type(error).__name__})") from error


def write_file(path: str | os.PathLike[str], kind: str, version: int, values: Values) -> None:
    """Write a versioned file atomically: a crash leaves the old one whole."""
    target = Path(path)
    data = pack({"format": kind, "version": version, **values})
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".writing-") as scratch:
            with open(Path(scratch, "new"), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, target)
    except OSError as error:
        raise FedSafeError(f"Can't write the {kind} to {target}: {error.strerror}.") from error


def read_file(path: str | os.PathLike[str], kind: str, version: int) -> dict[str, Any]:
    """Read what `write_file` wrote, in any format version up to `version`."""
    try:
        values = unpack(Path(path).read_bytes())
    except OSError as error:
        raise FedSafeError(f"Can't read the {kind} {path}: {error.strerror}.") from error
    except FedSafeError as error:
        raise FedSafeError(f"Can't read the {kind} {path}: {error}. Use an intact copy.") from error
    if values.get("format") != kind:
        raise FedSafeError(f"{path} is not a {kind} file. Check the path.")
    if values.get("version") not in range(1, version + 1):
        raise FedSafeError(f"{path} was written by a newer fedsafe-plugins. Upgrade to read it.")
    return values
