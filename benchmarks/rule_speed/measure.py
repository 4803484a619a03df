"""Time and peak memory of one contender."""

import ctypes
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

REPEAT_FOR_SECONDS = 0.3
SLOW_SECONDS = 1.5
MAX_REPEATS = 30


def best_ms(get_ready: Callable[[], Callable[[], object]]) -> float:
    """The best of several runs. Only a slow first run stands alone."""
    times: list[float] = []
    while sum(times[1:]) < REPEAT_FOR_SECONDS and len(times) < MAX_REPEATS:
        run = get_ready()
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
        if times[0] > SLOW_SECONDS:
            break
    return 1000 * min(times)


def added_bytes(run: Callable[[], object]) -> int | None:
    """How far one run raises the process's resident memory. Measured on Linux only."""
    if sys.platform != "linux":
        return None
    # Freed memory that the allocator still holds would hide new use.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak_bytes()
    run()
    return _peak_bytes() - before


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
