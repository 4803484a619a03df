"""NumPy's `.npy` bytes, in which toolkits send arrays, as tensors that are not copied."""

import io
import math
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

MAX_HEADER_BYTES = 1024


def read_arrays(arrays: Mapping[str, bytes], originals: Mapping[str, Any]) -> dict[str, Any]:
    """View `.npy` bytes as read-only tensors. Where they hold none, the original takes its place.

    Nothing is allocated on a header's word.
    """
    state = {}
    with warnings.catch_warnings():
        # torch warns of read-only memory, and NumPy of odd headers.
        warnings.simplefilter("ignore")
        for key, data in arrays.items():
            try:
                state[key] = _view(data)
            except Exception:  # NumPy's header parser raises many kinds.
                state[key] = originals[key]
    return state


def write_array(tensor: Tensor) -> bytes:
    """The `.npy` bytes of a tensor. One that `read_arrays` made still has them."""
    if "npy" in vars(tensor):
        return vars(tensor)["npy"]
    array = tensor.contiguous().numpy(force=True)
    return b"".join((_write_header(array.shape, array.dtype.str), array.data))


def _view(data: bytes) -> Tensor:
    start = 10 + data[8] + 256 * data[9]
    if start > MAX_HEADER_BYTES:
        raise ValueError("overlong header")
    shape, dtype, order, size = _read_header(data[:start])
    if len(data) != start + size:
        raise ValueError("the header and the data differ in size")
    array: Any = np.ndarray(shape, dtype, data, start, None, order)
    if start % 8 or not dtype.isnative:
        return torch.from_numpy(array.astype(dtype.newbyteorder("=")))
    tensor = torch.from_numpy(array)
    vars(tensor)["npy"] = data
    return tensor


# Parsing a header costs more than viewing its array, and a model has only a few distinct ones.
@lru_cache(maxsize=1024)
def _read_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any], Literal["C", "F"], int]:
    stream = io.BytesIO(header)
    # NumPy writes later versions only for record types.
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("not version 1.0")
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.kind not in "biufc" or min(shape, default=0) < 0:
        raise ValueError("not an array of numbers")
    return shape, dtype, "F" if fortran else "C", math.prod(shape) * dtype.itemsize


@lru_cache(maxsize=1024)
def _write_header(shape: tuple[int, ...], dtype: str) -> bytes:
    stream = io.BytesIO()
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()
