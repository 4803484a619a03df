"""What travels in Flower's messages: arrays as `.npy` bytes, and our packed values."""

import io
import math
import reprlib
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedsafe_plugins import MAX_EVIDENCE_BYTES, FedSafeError, unpack

INSTRUCTIONS = "fedsafe.instructions"
EVIDENCE = "fedsafe.evidence"
QUESTION = "fedsafe.question"
QUERY_ACTION = "fedsafe"

MAX_HEADER_BYTES = 1024

Arrays = Mapping[str, bytes]


def decode(arrays: Arrays) -> dict[str, Tensor]:
    """View `.npy` bytes as read-only tensors. Nothing is allocated on a header's word."""
    tensors = {}
    with warnings.catch_warnings():
        # torch warns of read-only memory, and NumPy of odd headers.
        warnings.simplefilter("ignore")
        for key, data in arrays.items():
            try:
                tensors[key] = _view(data)
            except Exception:  # NumPy's header parser raises many kinds.
                raise FedSafeError(f"{reprlib.repr(key)} is not a readable numeric array") from None
    return tensors


def encode(tensor: Tensor) -> bytes:
    """The `.npy` bytes of a tensor."""
    array = tensor.contiguous().numpy(force=True)
    return b"".join((_write_header(array.shape, array.dtype.str), array.data))


def unpack_evidence(data: object) -> dict[str, Any]:
    """Decode what a client attached, if anything."""
    if data is None:
        return {}
    if not isinstance(data, bytes) or len(data) > MAX_EVIDENCE_BYTES:
        raise FedSafeError(f"its evidence is not packed into {MAX_EVIDENCE_BYTES:,} bytes or fewer")
    try:
        return unpack(data)
    except FedSafeError as error:
        raise FedSafeError(f"its evidence is unreadable: {error}") from None


def _view(data: bytes) -> Tensor:
    start = 10 + data[8] + 256 * data[9]
    if start > MAX_HEADER_BYTES:
        raise ValueError("overlong header")
    shape, dtype, order, size = _read_header(data[:start])
    if len(data) != start + size:
        raise ValueError("the header and the data differ in size")
    array: Any = np.ndarray(shape, dtype, data, start, None, order)
    if start % 8 or not dtype.isnative:
        array = array.astype(dtype.newbyteorder("="))
    return torch.from_numpy(array)


# Parsing a header costs more than viewing its array, and a model has only a few distinct ones.
@lru_cache(maxsize=1024)
def _read_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any], Literal["C", "F"], int]:
    stream = io.BytesIO(header)
    # NumPy writes later versions only for record types.
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("not version 1.0")
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.kind not in "biuf" or min(shape, default=0) < 0:
        raise ValueError("not an array of real numbers")
    return shape, dtype, "F" if fortran else "C", math.prod(shape) * dtype.itemsize


@lru_cache(maxsize=1024)
def _write_header(shape: tuple[int, ...], dtype: str) -> bytes:
    stream = io.BytesIO()
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()
