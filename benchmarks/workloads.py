"""The workloads of the `fit` suite. `load(name)` gives one, for profiling as well."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from . import data, reference
from .cache import cached
from .settings import Settings

_FULL_SIZE = Settings()


@dataclass(frozen=True)
class Workload:
    label: str
    x: Any  # a NumPy matrix or stack, or a SciPy matrix
    k: float
    expected: np.ndarray  # float64 variances: all, or of sparse data the largest
    batch_rows: int | None = None  # set for a stream

    @property
    def is_sparse(self) -> bool:
        return sparse.issparse(self.x)

    @property
    def count(self) -> int:
        return reference.count_for(self.k, self.expected)

    @property
    def nbytes(self) -> int:
        x = self.x
        return x.data.nbytes + x.indices.nbytes + x.indptr.nbytes if self.is_sparse else x.nbytes

    @property
    def title(self) -> str:
        return describe(self.label, self.x.shape, self.k)

    def batches(self, x: Any) -> Any:
        """A one-shot stream of `x`, which is the data in any library."""
        return (x[start : start + self.batch_rows] for start in range(0, len(x), self.batch_rows))


def describe(label: str, shape: tuple[int, ...], k: float) -> str:
    return f"{label} {'×'.join(f'{size:,}' for size in shape)}, k={k}"


def _dense(label: str, name: str, make: Callable[[], Any], k: float, **extra: Any) -> Workload:
    x = cached(name, lambda: np.ascontiguousarray(make()))
    return Workload(
        label, x, k, cached(f"{name}-variances", lambda: reference.variances(x)), **extra
    )


def synthetic(n: int, d: int, k: float, settings: Settings, decay: float = 0.5) -> Workload:
    """With no decay, the data is Gaussian noise."""
    n, d = settings.shape(n, d)
    make = (
        (lambda: data.synthetic(n, d, decay).numpy()) if decay else lambda: data.noise(n, d).numpy()
    )
    return _dense("synthetic", f"synthetic-{n}x{d}-{decay}", make, settings.components(k))


def _embeddings(settings: Settings, label: str = "GPT-2 embeddings", **extra: Any) -> Workload:
    n, d = settings.shape(50_257, 768)
    k = settings.components(16)
    return _dense(label, f"gpt2-{n}x{d}", lambda: data.embeddings()[:n, :d], k, **extra)


def _streamed(settings: Settings) -> Workload:
    rows = max(32, int(2048 * settings.size**0.5))
    return _embeddings(settings, "streamed embeddings", batch_rows=rows)


def _patches(settings: Settings) -> Workload:
    n, d = settings.shape(20_000, 4800)
    side = round((d / 3) ** 0.5)
    make = partial(data.patches, n, side)
    return _dense("image patches", f"patches-{n}x{side}", make, settings.components(50))


def log_counts(n: int, d: int, k: int, settings: Settings) -> Workload:
    (n, d), k = settings.shape(n, d), settings.components(k)
    name = f"counts-{n}x{d}"
    x = cached(name, partial(data.log_counts, n, d))
    expected = cached(f"{name}-variances-{k}", lambda: reference.sparse_variances(x, k + 11))
    return Workload("sparse log counts", x, k, expected)


def _stacked(settings: Settings) -> Workload:
    fits = max(2, int(2000 * settings.size))
    return _dense("stacked fits", f"stack-{fits}", lambda: data.stack(fits, 64, 16).numpy(), 3)


def _iris(settings: Settings) -> Workload:
    from sklearn.datasets import load_iris

    return _dense("iris", "iris", lambda: load_iris().data, 2)


WORKLOADS: dict[str, Callable[[Settings], Workload]] = {
    "tall": partial(synthetic, 1_000_000, 100, 10),
    "embeddings": _embeddings,
    "medium": partial(synthetic, 200_000, 768, 16),
    "patches": _patches,
    "wide": partial(synthetic, 1000, 50_000, 200),
    "fraction": partial(synthetic, 30_000, 1536, 0.95),
    "sparse": partial(log_counts, 50_000, 10_000, 50),
    "stream": _streamed,
    "stack": _stacked,
    "iris": _iris,
}


def load(name: str, settings: Settings = _FULL_SIZE) -> Workload:
    return WORKLOADS[name](settings)
