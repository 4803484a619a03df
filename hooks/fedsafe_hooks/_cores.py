"""Keeping light work on a block to the core whose cache holds it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

# torch shares an operation among threads only above this many values.
THREAD_GRAIN = 1 << 15


def on_one_core(tensor: Tensor, unless: bool = False) -> AbstractContextManager[None]:
    """A context in which this thread's operations on `tensor` start no other threads.

    Moving a block between cores' caches costs more than a few operations on it do, and on a busy
    machine each of thousands of small operations would wait for the slowest thread.
    """
    spreads = tensor.is_cpu and tensor.numel() > THREAD_GRAIN and torch.get_num_threads() > 1
    return _one_openmp_thread() if spreads and not unless else nullcontext()


@contextmanager
def _one_openmp_thread() -> Iterator[None]:
    # Unlike `torch.set_num_threads`, this is cheap and leaves the process's other threads alone.
    counts = [(runtime, runtime.get_num_threads()) for runtime in _openmp_runtimes()]
    try:
        for runtime, _ in counts:
            runtime.set_num_threads(1)
        yield
    finally:
        for runtime, count in counts:
            runtime.set_num_threads(count)


@cache
def _openmp_runtimes() -> list[Any]:
    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)
