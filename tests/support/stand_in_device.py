"""A stand-in accelerator: real values from the CPU's kernels, under an accelerator's rules.

A tensor is on the stand-in if its storage carries a mark, so views and parameters follow by
themselves. A torch function mode sets the marks, and answers questions such as `tensor.device`.
No backend is registered, so nothing outlasts the `with` block. The stand-in shows neither a real
device's rounding and speed, nor which operators it lacks.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Their arguments may be on different devices, and the result is where the first one is.
_CROSSING = {"copy_", "view_as", "expand_as", "reshape_as"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_MOVING = {"to", "cpu", "type_as"}
_UNCHECKED = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "device", "backward"}


class DeviceError(BaseException):
    """A real accelerator would refuse this. Not an `Exception`, so that no handler hides it."""


@contextmanager
def stand_in(float64=True):
    """Yield a `StandIn`, whose `device` can be used inside the block.

    It follows CUDA under `torch.use_deterministic_algorithms(True)`. Without `float64` it also
    follows Apple's MPS, and takes its name.
    """
    with mock.patch.object(torch, "Generator", _Generator), StandIn(float64) as mode:
        yield mode


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_stand_in = torch.device(device).type != "cpu"
        return generator

    def __init__(self, device="cpu"):
        pass


class StandIn(TorchFunctionMode):
    def __init__(self, float64):
        super().__init__()
        self.device = torch.device("xpu" if float64 else "mps", 0)
        self.copied_to_host = []
        """The number of values in each copy from the device."""
        self.operations = Counter()
        self._float64 = float64

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name in _UNCHECKED:
            return function(*args, **kwargs)
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _MOVING:
            return self._move(name, *args, **kwargs)
        tensors = _tensors_in([args, kwargs])
        there = [tensor for tensor in tensors if _is_marked(tensor)]
        if kwargs.get("device") is not None:
            on_device = self._is_mine(kwargs["device"])
            if on_device:
                kwargs["device"] = "cpu"
            if name in ("as_tensor", "asarray") and tensors and bool(there) != on_device:
                return self._move(
                    "to", args[0], self.device if on_device else "cpu", kwargs.get("dtype")
                )
        elif name in _CROSSING or name.startswith("new_"):
            on_device = _is_marked(args[0])
            if name == "copy_" and there and not on_device:
                self.copied_to_host.append(args[1].numel())
        else:
            on_device = bool(there)
            if there:
                _check_devices(name, args, kwargs, tensors)
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "on_stand_in", False) != on_device:
            raise DeviceError(f"{name} got a generator of another device")
        if on_device:
            self.operations[name] += 1
            self._check_operation(name, args, kwargs)
        result = function(*args, **kwargs)
        if on_device:
            self._place(result, tensors, there)
        return result

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name in ("device", "is_cpu", "grad") and _is_marked(tensor):
            if name != "grad":
                return self.device if name == "device" else False
            self._place(value, [], [tensor])
        return value

    def _move(self, name, tensor, *args, **kwargs):
        was = now = _is_marked(tensor)
        dtype = tensor.dtype
        for target in ("cpu",) if name == "cpu" else (*args, *kwargs.values()):
            if isinstance(target, Tensor):
                now, dtype = _is_marked(target), target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif isinstance(target, str | torch.device):
                now = self._is_mine(target)
        moved = tensor.to(
            dtype,
            copy=kwargs.get("copy", False) or was != now,
            memory_format=kwargs.get("memory_format", torch.preserve_format),
        )
        if now:
            self._place(moved, [], [tensor] if was else [])
        elif was:
            self.copied_to_host.append(tensor.numel())
        return moved

    def _is_mine(self, device):
        return torch.device(device).type == self.device.type

    def _place(self, result, inputs, inputs_there):
        for tensor in _tensors_in([result]):
            if any(tensor is given for given in inputs):
                continue
            tensor.untyped_storage().on_stand_in = True
            is_new = all(given.dtype is not torch.float64 for given in inputs_there)
            if tensor.dtype is torch.float64 and is_new and not self._float64:
                self._refuse("the device has no float64")

    def _check_operation(self, name, args, kwargs):
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise DeviceError("NumPy can't read a tensor on the device")
        # These are in the list that `torch.use_deterministic_algorithms` documents.
        if (
            (name in ("median", "nanmedian") and (len(args) > 1 or "dim" in kwargs))
            or (name == "bincount" and len(_tensors_in([args, kwargs])) > 1)
            or (name == "cumsum" and args[0].is_floating_point())
        ):
            self._refuse(f"this form of {name} is not deterministic on CUDA")

    def _refuse(self, problem):
        frame = sys._getframe()
        while frame.f_globals["__name__"].partition(".")[0] in (__name__, "torch"):
            frame = frame.f_back
        path = Path(frame.f_code.co_filename).as_posix()
        raise DeviceError(f"{path}:{frame.f_lineno}: {problem}")


def _check_devices(name, args, kwargs, tensors):
    """For an operation with at least one tensor on the device."""
    in_place = name.endswith("_") and not name.endswith("__")
    if name in _INDEXING:
        # Indices may stay on the host, and a plain slice is assigned by a copy across devices.
        indices = _tensors_in([args[1]])
        must_be_there = [args[0]] if any(map(_is_marked, indices)) else []
        if indices and len(args) > 2:
            must_be_there += [args[0], *(x for x in _tensors_in([args[2]]) if x.dim())]
    else:
        # A single number on the host mixes with anything, but can't take the result.
        must_be_there = [tensor for tensor in tensors if tensor.dim()]
        must_be_there += _tensors_in([kwargs.get("out"), args[:1] if in_place else None])
    if not all(map(_is_marked, must_be_there)):
        raise DeviceError(f"{name} got tensors on the host and on the device")


def _is_marked(tensor):
    return isinstance(tensor, Tensor) and hasattr(tensor.untyped_storage(), "on_stand_in")


def _tensors_in(items):
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple | dict):
            found += _tensors_in(item.values() if isinstance(item, dict) else item)
    return found
