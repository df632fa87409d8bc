"""Fits a .npy file under a memory cap: `python -m benchmarks.capped FILE K BYTES` prints JSON."""

from __future__ import annotations

import json
import os
import resource
import sys
import time


def main(path: str, k: int, cap: int) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "2")  # each thread's buffer counts
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    import numpy as np

    import xpca

    from .memory import allocated

    try:
        loads_whole = np.load(path).size > 0
    except MemoryError:
        loads_whole = False
    x = np.load(path, mmap_mode="r")
    _, peak = allocated(lambda: xpca.fit(x, k))
    start = time.perf_counter()
    variances = xpca.fit(x, k).explained_variance.tolist()
    seconds = time.perf_counter() - start
    found = {"variances": variances, "seconds": seconds, "memory": peak, "loads_whole": loads_whole}
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
