"""Spreading tiles over the cores, for work that NumPy and SciPy would do on one."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

S = TypeVar("S")
T = TypeVar("T")

_MOST_THREADS = 8  # more would queue for the interpreter's lock


def thread_count() -> int:
    """As many as this process has cores, under the limit that OpenMP and BLAS were given."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(
        cores or 1, _MOST_THREADS, max(1, int(limit)) if limit.isdecimal() else _MOST_THREADS
    )


def map_in_threads(function: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
    """In order, so that sums do not depend on the number of threads."""
    workers, errors = thread_count(), np.geterr()
    if workers == 1 or not threading.main_thread().is_alive():  # after which pools take no work
        yield from map(function, items)
        return
    waiting: deque[Future[T]] = deque()
    with ThreadPoolExecutor(workers, initializer=lambda: np.seterr(**errors)) as pool:
        for item in items:  # `pool.map` would hold every result at once
            waiting.append(pool.submit(function, item))
            if len(waiting) > workers + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
