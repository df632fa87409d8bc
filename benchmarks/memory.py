"""Meters of the extra peak memory of a call. Each returns the call's result and the bytes."""

from __future__ import annotations

import ctypes
import platform
import re
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

Call = Callable[[], Any]
Meter = Callable[[Call], tuple[Any, int | None]]

_RESET = Path("/proc/self/clear_refs")


def unmeasured(call: Call) -> tuple[Any, None]:
    return call(), None


def resident(call: Call) -> tuple[Any, int | None]:
    """Linux's high-water mark of resident memory, which sees every library's allocations."""
    if platform.libc_ver()[0] != "glibc" or not _RESET.exists():
        return unmeasured(call)
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    _RESET.write_text("5")
    before = _status("VmRSS")
    return call(), max(0, _status("VmHWM") - before)


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def allocated(call: Call) -> tuple[Any, int]:
    """What Python and NumPy allocate. The pages of a mapped file, being cache, do not count."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def torch_cuda(call: Call) -> tuple[Any, int]:
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return call(), torch.cuda.max_memory_allocated() - before


def cupy_pool(call: Call) -> tuple[Any, int]:
    """The growth of CuPy's pool, which keeps all that it took."""
    import cupy

    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    return call(), pool.total_bytes() - before
