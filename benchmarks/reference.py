"""The judge: variances in float64, by code that shares nothing with xpca."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

_TILE_CELLS = 2**24


def variances(x: Any, center: bool = True) -> np.ndarray:
    """All variances of a dense matrix or a stack, from its covariance or Gram matrix."""
    x = torch.as_tensor(x)
    n, d = x.shape[-2:]
    if n >= d:
        tiles = x.split(max(1, _TILE_CELLS // d), dim=-2)
        mean = sum(tile.double().sum(-2, keepdim=True) for tile in tiles) / n
        centred = (tile.double() - center * mean for tile in tiles)
    else:
        columns = (tile.double() for tile in x.split(max(1, _TILE_CELLS // n), dim=-1))
        centred = ((tile - center * tile.mean(-2, keepdim=True)).mT for tile in columns)
    square = sum(tile.mT @ tile for tile in centred)
    return host(torch.linalg.eigvalsh(square).flip(-1) / (n - 1))


def sparse_variances(x: Any, count: int, center: bool = True) -> np.ndarray:
    """The largest variances of a SciPy matrix, by ARPACK."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    x = x.astype(np.float64)
    n, d = x.shape
    mean = center * np.asarray(x.mean(axis=0)).ravel()
    scatter = LinearOperator((d, d), lambda v: x.T @ (x @ v) - n * mean * (mean @ v), dtype=float)
    start = np.random.default_rng(0).standard_normal(d)
    values = eigsh(scatter, min(count, d - 1), v0=start, tol=1e-10, return_eigenvectors=False)
    return np.sort(values)[::-1] / (n - 1)


def count_for(k: float, expected: np.ndarray) -> int:
    """The count of components that `k`, a count or a fraction, comes to."""
    if isinstance(k, int):
        return k
    return int(np.searchsorted(np.cumsum(expected), k * expected.sum())) + 1


def worst_error(found: Any, expected: np.ndarray) -> float:
    """The largest relative error among the variances found."""
    found = host(found)
    return float(np.max(np.abs(found / expected[..., : found.shape[-1]] - 1)))


def host(x: Any) -> np.ndarray:
    if isinstance(x, torch.Tensor):
        return x.double().numpy(force=True)
    return np.asarray(x.get() if hasattr(x, "get") else x, dtype=np.float64)
