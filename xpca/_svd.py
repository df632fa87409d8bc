"""The truncated singular value decomposition: an uncentred fit, with its left vectors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from . import _backend
from ._accuracy import Report
from ._analysis.scores import scores
from ._backend import Array, Space
from ._blocks import Block, DenseBlock, Origin
from ._finish import fit_source
from ._fit import warn_unless_converged
from ._linalg import leading_phases, nonzero, orthonormalize
from ._options import Options, check_choice, check_k
from ._parameters import Parameters
from ._solvers import Problem
from ._sources import Reading, Source, open_source
from ._sums import fold

_UNCENTRED = Options(center=False, ddof=0)


@dataclass(frozen=True, eq=False)
class SVDResult:
    """`a ≈ (U * S) @ Vh`. Unpacks as `U, S, Vh`.

    Attributes:
        U: (n, k) orthonormal columns.
        S: (k,) singular values, falling.
        Vh: (k, d) orthonormal rows, the largest entry of each positive.
        report: How the answer was found.
    """

    U: Array
    S: Array
    Vh: Array
    report: Report

    def __iter__(self) -> Iterator[Array]:
        return iter((self.U, self.S, self.Vh))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def reduce_columns(self) -> Array:
        """(n, k) U·S: each row of `a` in k numbers."""
        with _backend.precise(_backend.space_of(self.U)):
            return self.U * self.S[..., None, :]

    def reduce_rows(self) -> Array:
        """(k, d) S·Vh: each column of `a` in k numbers."""
        with _backend.precise(_backend.space_of(self.U)):
            return self.S[..., None] * self.Vh

    def reconstruct(self) -> Array:
        """(n, d) the best approximation of rank k."""
        with _backend.precise(_backend.space_of(self.U)):
            return self.reduce_columns() @ self.Vh

    def error(self, a: Any, ord: str | int = "fro") -> Array:
        """The norm of `a − reconstruct()`: Frobenius, or the spectral one with `ord=2`."""
        check_choice("ord", ord, ("fro", 2))
        source, space = _open(a), _backend.space_of(self.U)
        shape = (*source.leading, source.n_rows, source.n_features)
        expected = (*self.U.shape[:-1], self.Vh.shape[-1])
        if shape != expected or not space.holds(source.space):
            raise ValueError(
                f"a has shape {shape} and is in {source.space.place}, but the decomposition is of "
                f"shape {expected} in {space.place}. Pass the matrix that was decomposed."
            )
        with _backend.precise(space):
            difference = _Difference(
                source, _backend.detach(self.reduce_columns()), _backend.detach(self.Vh)
            )
            norm, axis = _frobenius(difference) if ord == "fro" else _spectral(difference)
        if _backend.is_array(a) and any(map(_backend.needs_gradient, (a, self.U))):
            from ._gradient import attach_norm_gradient

            return attach_norm_gradient(a - self.reconstruct(), norm, axis)
        return norm


def _singular_values(parameters: Parameters) -> Array:
    assert parameters.dof is not None
    return parameters.deviations * parameters.dof**0.5


def _frobenius(source: Source) -> tuple[Array, None]:
    data = Problem(source, _UNCENTRED).data
    norm = data.space.xp.sqrt(data.trace) * (1.0 if data.size is None else data.size)
    return data.space.cast(norm[..., 0, 0], data.space.real), None


def _spectral(source: Source) -> tuple[Array, Array]:
    """The largest singular value, and its axis (..., 1, d)."""
    largest = fit_source(source, replace(_UNCENTRED, count=1))
    return _singular_values(largest)[..., 0], largest.components


class _Difference(Source):
    """The rows of `a − left @ right`, formed a tile at a time."""

    def __init__(self, source: Source, left: Array, right: Array) -> None:
        self._source, self._left, self._right = source, left, right
        self.space = source.space.promote(_backend.space_of(left))
        self.leading, self.n_rows, self.n_features = (
            source.leading,
            source.n_rows,
            source.n_features,
        )

    def reduce(self, function: Any, merge: Any, pairwise: bool) -> Any:
        space, start = self.space, 0

        def of_tile(tile: Block) -> Any:
            nonlocal start
            left = self._left[..., start : start + tile.n_rows, :]
            rows = space.cast(tile.dense(), space.dtype) - left @ self._right
            difference = DenseBlock(space, rows, None, Origin(start))
            start += tile.n_rows
            return function(difference)

        def of_block(block: Block) -> Any:
            tiles = block.tiles(block.rows_in(space.machine.square_product_bytes))
            return fold(map(of_tile, tiles), merge, pairwise)

        return self._source.reduce(of_block, merge, pairwise)


def _open(a: Any) -> Source:
    if not _backend.is_dask(a):
        source = open_source(a, Reading(leading_axes="batch" if _backend.is_array(a) else None))
        if source.has_columns:
            return source
    raise TypeError(
        "svd needs a matrix in memory or in a file, as U has a row for each of its rows. "
        "For a stream or a Dask array use xpca.fit(x, k, center=False)."
    )


def svd(
    a: Any,
    k: int | None = None,
    *,
    solver: str = "auto",
    tol: float | None = None,
    max_passes: int | None = None,
    seed: int | None = 0,
) -> SVDResult:
    """The `k` leading singular triplets of `a` (n, d), dense or sparse, with no centring.

    The other arguments are those of `fit`. Leading axes are separate matrices. `U` takes one more
    read of `a`, which `max_passes` and the report do not count. The result is differentiable if `a`
    is a dense tensor.

    >>> import numpy as np, xpca
    >>> U, S, Vh = xpca.svd(np.array([[3.0, 0], [0, -4], [0, 0]]))
    >>> S.round(6)
    array([4., 3.])
    """
    options = replace(_UNCENTRED, solver=solver, tol=tol, max_passes=max_passes, seed=seed)
    result = _svd(a, k, options)
    warn_unless_converged(result.report, max_passes)
    return result


def randomized_svd(
    a: Any,
    k: int | None,
    *,
    tol: float | None = None,
    max_passes: int | None = None,
    seed: int | None = 0,
) -> SVDResult:
    """`svd` with `solver="randomized"`."""
    options = replace(_UNCENTRED, solver="randomized", tol=tol, max_passes=max_passes, seed=seed)
    result = _svd(a, k, options)
    warn_unless_converged(result.report, max_passes)
    return result


def _svd(a: Any, k: int | None, options: Options) -> SVDResult:
    source = _open(a)
    if source.n_rows:
        options = replace(options, count=check_k(k, min(source.n_rows, source.n_features)))
    space = source.space
    with _backend.precise(space):
        parameters = fit_source(source, options)
        values = _singular_values(parameters)
        images = source.reduce(partial(scores, parameters), partial(_join_rows, space), True)
        images = images / nonzero(space, values[..., None, :1])
        left, rows = _polished(space, images, parameters, np.random.default_rng(options.seed))
        if _backend.needs_gradient(a) and _backend.is_array(a):
            from ._gradient import attach_svd_gradient

            left, values, rows = attach_svd_gradient(a, parameters, left, values, rows)
    return SVDResult(left, values, rows, parameters.report)


def _join_rows(space: Space, above: Array, below: Array) -> Array:
    return space.xp.concat([above, below], axis=-2)


def _polished(
    space: Space, images: Array, parameters: Parameters, rng: np.random.Generator
) -> tuple[Array, Array]:
    """U and Vh, rotated within their spans so that A·V = U·S holds to rounding."""
    left = orthonormalize(space, images, rng)
    core = space.cast(_backend.inner_products(space, left, images), space.wide)
    left_rotation, _, right_rotation = _backend.svd(space, core)
    rows = space.cast(right_rotation, space.dtype) @ parameters.components
    phases = leading_phases(space, rows)
    left = left @ (space.cast(left_rotation, space.dtype) * space.adjoint(phases))
    return left, rows * phases
