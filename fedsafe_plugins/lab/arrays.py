"""Reading an .npz file of examples, in the shapes and types that people save them in."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_NAMES = ("train_x", "train_y", "test_x", "test_y")
_CHANNELS = (1, 3, 4)


def read_arrays(path: Path) -> list[tuple[Array, Array]]:
    """The training and the test part. Images come as bytes with their channels last."""
    with np.load(path) as arrays:
        if missing := [name for name in _NAMES if name not in arrays]:
            raise ValueError(f"it has no {missing[0]}, and needs the arrays {', '.join(_NAMES)}")
        train_x, train_y, test_x, test_y = (_finite(arrays[name], name) for name in _NAMES)
    if (
        train_x.ndim < 2
        or train_x.shape[1:] != test_x.shape[1:]
        or train_x.dtype.kind not in "biuf"
    ):
        raise ValueError(
            f"train_x has the shape {train_x.shape} and test_x has {test_x.shape}. Both must hold "
            "numbers, with one row of the same shape for each example"
        )
    white = _white(train_x)
    return [
        (_inputs(inputs, white), _labels(labels, len(inputs), part))
        for part, inputs, labels in (("train", train_x, train_y), ("test", test_x, test_y))
    ]


def _finite(array: Array, name: str) -> Array:
    if not array.size or (array.dtype.kind == "f" and not np.isfinite(array).all()):
        raise ValueError(f"{name} is empty, or has NaN or infinity in it. Fill in those values")
    return array


def _white(inputs: Array) -> int | None:
    """The value of a white pixel, or None if these are not plain images."""
    is_shaped = inputs.ndim == 4 or (inputs.ndim == 3 and inputs.dtype == np.uint8)
    if not is_shaped or inputs.min() < 0 or inputs.max() > 255:
        return None
    return 1 if inputs.dtype != np.uint8 and inputs.max() <= 1 else 255


def _inputs(inputs: Array, white: int | None) -> Array:
    if white and inputs.ndim == 3:
        return inputs[..., None]
    if inputs.ndim != 4:
        return inputs
    channels_last = inputs.shape[3] in _CHANNELS or inputs.shape[1] not in _CHANNELS
    if not white:  # Normalised images go to the model as they are, with their channels first.
        return np.moveaxis(inputs, 3, 1) if channels_last else inputs
    if inputs.dtype != np.uint8:
        inputs = (inputs * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return inputs if channels_last else np.moveaxis(inputs, 1, 3)


def _labels(labels: Array, count: int, part: str) -> Array:
    if labels.shape[:1] != (count,):
        raise ValueError(
            f"{part}_x has {count} examples, and {part}_y has the shape {labels.shape}"
        )
    if labels.size == count:
        return labels.ravel()
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    raise ValueError(f"{part}_y must have one label for each example, or be one-hot")
