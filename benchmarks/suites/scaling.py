"""Data beyond memory: ten times the rows, a file under a memory cap, and Dask.

Larger data is the same rows repeated, whose variances follow from those of one copy.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

import xpca

from .. import cache, memory
from ..contenders import XPCA, fitted_by_xpca
from ..measure import Comparison, Entry, Result, measure
from ..reference import worst_error
from ..settings import Settings
from ..workloads import Workload, describe, log_counts, synthetic

_BATCH_ROWS = 2048
_CAP_BYTES = 2**29
INCREMENTAL = "IncrementalPCA"
DASK_ML = "dask-ml"


def run(settings: Settings) -> Iterator[Comparison]:
    for kind in filter(settings.wants, _SOURCES):
        yield from _growth(kind, settings)
    if settings.wants("capped"):
        yield _capped(settings)
    if settings.wants("dask"):
        yield _dask(settings)


def _repeated_variances(workload: Workload, copies: int) -> np.ndarray:
    n = workload.x.shape[0]
    return workload.expected * (n - 1) * copies / (n * copies - 1)


def _title(label: str, workload: Workload, copies: int) -> str:
    n, d = workload.x.shape
    return describe(label, (n * copies, d), workload.k)


def _batches(x: np.ndarray, copies: int) -> Iterator[np.ndarray]:
    for _ in range(copies):
        yield from np.array_split(x, max(1, len(x) // _BATCH_ROWS))


def _stream(x: np.ndarray, copies: int) -> AbstractContextManager[Callable[[], Any]]:
    return nullcontext(partial(_batches, x, copies))


def _sparse(x: Any, copies: int) -> AbstractContextManager[Callable[[], Any]]:
    whole = sparse.vstack([x] * copies, format="csr")
    return nullcontext(lambda: whole)


def _fill(target: Any, x: np.ndarray) -> None:
    for start in range(0, len(target), len(x)):
        target[start : start + len(x)] = x


@contextmanager
def _memmap(x: np.ndarray, copies: int) -> Iterator[Callable[[], np.memmap]]:
    with tempfile.TemporaryDirectory(dir=cache.folder()) as folder:
        path, shape = Path(folder, "rows.npy"), (copies * len(x), x.shape[1])
        target = np.lib.format.open_memmap(path, "w+", x.dtype, shape)
        _fill(target, x)
        target.flush()
        del target
        yield partial(np.load, path, mmap_mode="r")


@contextmanager
def _hdf5(x: np.ndarray, copies: int) -> Iterator[Callable[[], Any]]:
    import h5py

    with (
        tempfile.TemporaryDirectory(dir=cache.folder()) as folder,
        h5py.File(Path(folder, "rows.h5"), "w") as file,
    ):
        dataset = file.create_dataset("x", (copies * len(x), x.shape[1]), x.dtype)
        _fill(dataset, x)
        file.flush()
        yield lambda: dataset


_SOURCES = {"stream": _stream, "memmap": _memmap, "h5py": _hdf5, "sparse": _sparse}


def _growth(kind: str, settings: Settings) -> Iterator[Comparison]:
    if kind == "sparse":
        workload = log_counts(20_000, 10_000, 20, settings)
    else:
        workload = synthetic(100_000, 256, 16, settings)
    ours = []
    for copies in (1, 10):
        name, title = f"{kind}-{copies}x", _title(kind, workload, copies)
        expected = _repeated_variances(workload, copies)
        try:
            with _SOURCES[kind](workload.x, copies) as source:
                entries = {XPCA: partial(_ours, source, workload.k)}
                if kind == "stream" and "sklearn" in settings.peers:
                    entries[INCREMENTAL] = partial(_incremental, source, workload.k)
                results = [measure(*entry, expected, settings) for entry in entries.items()]
        except ModuleNotFoundError as error:
            results = [Result(XPCA, note=f"not installed: {error.name}")]
        ours.append(results[0])
        remark = ""
        if len(ours) == 2 and all(result.seconds for result in ours):
            time, peak = ours[1].seconds / ours[0].seconds, ours[1].memory / ours[0].memory
            remark = f"Ten times the rows took {time:.1f}× the time and {peak:.2f}× the memory."
        yield Comparison(name, title, results, INCREMENTAL, workload.nbytes * copies, remark)


def _ours(source: Callable[[], Any], k: int) -> Entry:
    return fitted_by_xpca(lambda: xpca.fit(source(), k, progress=False), meter=memory.allocated)


def _incremental(source: Callable[[], Any], k: int) -> Entry:
    from sklearn.decomposition import IncrementalPCA

    def fit() -> np.ndarray:
        model = IncrementalPCA(k)
        for batch in source():
            model.partial_fit(batch)
        return model.explained_variance_

    return Entry(fit)


def _capped(settings: Settings) -> Comparison:
    """The cap cannot shrink with `size`, as Python and BLAS need part of it."""
    workload = synthetic(100_000, 256, 16, settings)
    copies = 21
    size, title = workload.nbytes * copies, _title("memmap under a cap", workload, copies)
    if sys.platform != "linux":
        return Comparison("capped", title, [Result(XPCA, note="skipped: RLIMIT_DATA needs Linux")])
    with _memmap(workload.x, copies) as source:
        arguments = map(str, (source().filename, workload.k, _CAP_BYTES))
        command = [sys.executable, "-m", "benchmarks.capped", *arguments]
        child = subprocess.run(
            command, capture_output=True, text=True, cwd=Path(__file__).parents[2]
        )
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        return Comparison("capped", title, [Result(XPCA, note=f"failed: {reason}")])
    found = json.loads(child.stdout)
    error = worst_error(found["variances"], _repeated_variances(workload, copies))
    remark = (
        f"The file has {size / 1e6:,.0f} MB, {size / _CAP_BYTES:.1f}× the cap of "
        f"{_CAP_BYTES / 1e6:.0f} MB (RLIMIT_DATA). Under the same cap, np.load of the whole file "
        f"{'succeeds' if found['loads_whole'] else 'raises MemoryError'}."
    )
    result = Result(XPCA, found["seconds"], error, found["memory"], repeats=1)
    return Comparison("capped", title, [result], None, size, remark)


def _warmed(prepare: Callable[[], Entry]) -> Entry:
    """Workers import a library on its first use, which must never count as its time."""
    entry = prepare()
    entry.call()
    return entry


def _dask(settings: Settings) -> Comparison:
    workload = synthetic(200_000, 256, 16, settings)
    title, k = replace(workload, label="Dask").title, workload.k
    try:
        import dask.array as da
        from distributed import Client, LocalCluster, wait
    except ModuleNotFoundError as error:
        return Comparison("dask", title, [Result(XPCA, note=f"not installed: {error.name}")])

    def ours() -> Entry:
        return fitted_by_xpca(lambda: xpca.fit(x, k, progress=False), meter=memory.unmeasured)

    def theirs(**options: Any) -> Entry:
        from dask_ml.decomposition import PCA

        def fit() -> np.ndarray:
            return PCA(k, random_state=0, **options).fit(x).explained_variance_

        return Entry(fit, meter=memory.unmeasured)

    entries = {XPCA: ours}
    if "others" in settings.peers:
        entries |= {DASK_ML: theirs, f"{DASK_ML}, full": partial(theirs, svd_solver="full")}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        chunks = np.array_split(workload.x, 10 if len(workload.x) > 10 * workload.x.shape[1] else 2)
        held = zip(client.scatter(chunks), chunks, strict=True)
        x = da.concatenate([da.from_delayed(f, c.shape, c.dtype) for f, c in held]).persist()
        wait(x)
        results = [
            measure(name, partial(_warmed, prepare), workload.expected, settings)
            for name, prepare in entries.items()
        ]
    remark = f"{len(chunks)} chunks, held by two workers of one thread each."
    return Comparison("dask", title, results, DASK_ML, workload.nbytes, remark)
