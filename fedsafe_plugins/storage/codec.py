"""Tensors and JSON values as safetensors bytes: for the wire and for disk, never pickle."""

import copy
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedsafe_hooks import FedSafeError, Values
from fedsafe_plugins.storage.atomic import write_atomically

TREE = "json"
_TENSOR = "$tensor"
_COMPLEX = "$complex"


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild nested dicts, lists and tuples, with `function` applied to all that they hold."""
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, item) for item in tree)
    if isinstance(tree, dict):
        rebuilt = copy.copy(tree)
        for key, item in tree.items():
            rebuilt[key] = map_leaves(function, item)
        return rebuilt
    return function(tree)


def copy_values(tree: Any) -> Any:
    """A copy that shares no container and no tensor with the original."""
    return map_leaves(
        lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, tree
    )


def pack(values: Values) -> bytes:
    """Encode nested dicts and lists of tensors and JSON values. Tuples come back as lists."""
    tensors: dict[str, Tensor] = {}

    def encode(node: object) -> object:
        if isinstance(node, Tensor) and node.is_complex():  # which safetensors may not take
            return {_COMPLEX: encode(torch.view_as_real(node.resolve_conj()))}
        if isinstance(node, Tensor):
            name = str(len(tensors))
            # A copy, as safetensors refuses tensors that share memory.
            tensors[name] = node.detach().to(
                "cpu", memory_format=torch.contiguous_format, copy=True
            )
            return {_TENSOR: name}
        if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
            # A key can be a client's id, which must not pass for the mark of a tensor.
            return {f"${key}" if key[:1] == "$" else key: encode(node[key]) for key in node}
        if isinstance(node, list | tuple):
            return [encode(item) for item in node]
        if node is None or isinstance(node, str | int | float):
            return node
        raise FedSafeError(
            f"Can't store this {type(node).__name__}: use tensors, JSON values and text keys."
        )

    tree = json.dumps(encode(values)).encode()
    tensors[TREE] = torch.frombuffer(bytearray(tree), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def unpack(data: bytes) -> dict[str, Any]:
    """Decode what `pack` made. Anything else, from however hostile a source, is a FedSafeError."""
    try:
        tensors = safetensors.torch.load(data)

        def put_back(node: dict[str, Any]) -> object:
            if _TENSOR in node:
                return tensors.pop(node[_TENSOR])
            if _COMPLEX in node:
                return torch.view_as_complex(node[_COMPLEX])
            return {key.removeprefix("$"): value for key, value in node.items()}

        return dict(json.loads(tensors.pop(TREE).numpy().tobytes(), object_hook=put_back))
    except Exception as error:
        raise FedSafeError(f"the data is cut off or damaged ({type(error).__name__})") from error


def write_file(path: str | os.PathLike[str], kind: str, version: int, values: Values) -> None:
    """Write a versioned file atomically."""
    write_atomically(Path(path), pack({"format": kind, "version": version, **values}))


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
