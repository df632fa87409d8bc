"""Starting from a symmetric matrix: `eigh` and `fit_covariance`."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import _backend
from ._accuracy import Report
from ._backend import Array, Space
from ._blocks import open_block
from ._linalg import (
    diagonal,
    falling_eigh,
    graded_eigh,
    positive_part,
    power_of_two_above,
    row_sum,
    signed_rows,
)
from ._model import Model
from ._options import Options, check_count, check_k, check_number, parse_components
from ._parameters import Parameters
from ._sources.frame import open_frame

# A matrix may miss symmetry, or a covariance fall below zero, by this share of its size: enough
# for one that was computed in float32.
_SLACK = 1e-4


def open_square(c: Any, name: str) -> tuple[Space, Array, Array, tuple[str, ...] | None]:
    """The space, the finite matrix in the wide dtype over its size, that size, and its names."""
    if _backend.is_frame(c):
        block = open_frame(c, subject=name)
    else:
        block = open_block(_backend.detach(c), leading_axes="batch", subject=name)
    if block.shape[-1] != block.shape[-2]:
        raise ValueError(
            f"{name} must be square, but has shape {block.shape}. For rows of data, use xpca.fit "
            "or xpca.svd."
        )
    space, xp = block.space, block.space.xp
    with _backend.precise(space):
        block.check_finite("Fill it in.")
        matrix = space.cast(block.slice(0, block.n_rows).dense(), space.wide)
        size = power_of_two_above(space, xp.max(xp.abs(matrix), axis=(-2, -1), keepdims=True))
        return space, matrix / size, size, block.origin.feature_names


def _symmetric(space: Space, matrix: Array) -> Array:
    xp = space.xp
    if xp.any(xp.abs(matrix - space.adjoint(matrix)) > _SLACK):
        raise ValueError(
            "c must be symmetric (Hermitian), and is not. For rows of data use xpca.fit; for the "
            "dominant eigenpair of any square matrix, xpca.power_iteration."
        )
    return (matrix + space.adjoint(matrix)) / 2


def eigh(c: Any, k: int | None = None) -> tuple[Array, Array]:
    """The `k` largest eigenvalues (k,) of a symmetric matrix, falling, and their vectors (d, k).

    The largest entry of each vector is positive. Leading axes are separate matrices.

    >>> import numpy as np, xpca
    >>> xpca.eigh(np.array([[8.0, 4], [4, 14]]))[0].round(6)
    array([16.,  6.])
    """
    space, matrix, size, _ = open_square(c, "c")
    count = check_k(k, matrix.shape[-1])
    with _backend.precise(space):
        values, vectors = falling_eigh(space, _symmetric(space, matrix))
        values = space.cast((values * size)[..., 0, :count], space.real)
        return values, space.adjoint(signed_rows(space, vectors[..., :count]))


def fit_covariance(
    c: Any,
    n_components: int | float | str | None = None,
    *,
    mean: Any = None,
    n_samples: int | float | None = None,
) -> Model:
    """Fits a PCA to a (d, d) covariance or correlation matrix.

    Args:
        c: The matrix. Leading axes are separate fits.
        n_components: As for `fit`.
        mean: (d,) what `transform` subtracts; zeros by default.
        n_samples: The number of rows behind `c`, whose divisor is taken to be n − 1. Without it
            `singular_values` is None.
    """
    count, fraction, rule = parse_components(n_components)
    if n_samples is not None and not 1 < check_number("n_samples", n_samples) < np.inf:
        raise ValueError(f"n_samples must be more than 1, not {n_samples}.")
    space, matrix, size, names = open_square(c, "c")
    xp, order = space.xp, matrix.shape[-1]
    check_count(count, None, order)
    with _backend.precise(space):
        matrix = _symmetric(space, matrix)
        values, vectors = falling_eigh(space, matrix)
        if xp.any(values < -_SLACK * xp.abs(values[..., :1])):
            raise ValueError(
                f"c is not a covariance matrix: it has the negative eigenvalue "
                f"{float(xp.min(values * size)):.3g}. Use xpca.eigh for any symmetric matrix."
            )
        if not space.can_widen and xp.any(values < 1e5 * space.eps * values[..., :1]):
            values, vectors = graded_eigh(space, matrix)  # keeps features in very unlike units
        # What the matrix's own rounding could have put there is no variance.
        stored = space.eps * (diagonal(space, matrix) @ space.abs2(vectors))
        noise = (4 + order**0.5) * stored + (4 * space.eps) ** 2 * values[..., :1]
        values = values * space.cast(values > noise, values.dtype)

        def deviations(squares: Array) -> Array:
            roots = xp.sqrt(positive_part(space, squares)) * xp.sqrt(size)
            return space.cast(roots[..., 0, :], space.real)

        spreads = deviations(values)
        ones = xp.ones_like(spreads)
        parameters = Parameters(
            components=signed_rows(space, vectors),
            deviations=spreads,
            mean=_open_mean(mean, space, tuple(spreads.shape), names),
            scale=ones,
            feature_deviations=deviations(diagonal(space, matrix)),
            total_deviation=deviations(row_sum(space, values)),
            discarded=spreads[..., :0],
            multiplicities=ones[..., :0],
            dof=None if n_samples is None else ones[..., :1] * float(n_samples - 1),
            n_samples=n_samples.item() if isinstance(n_samples, np.generic) else n_samples,
            n_slots=order if n_samples is None else min(order, max(int(n_samples), count or 0)),
            is_centred=True,
            is_scaled=False,
            feature_names=names,
            report=Report("covariance", 0, True),
        )
        if fraction is not None:
            count = parameters.count_for(fraction)[0]
        elif rule is not None:
            from ._analysis.rules import count_by_rule

            count = count_by_rule(rule, parameters, None, Options())
        return Model(parameters.truncate(count or parameters.n_slots))


def _open_mean(
    mean: Any, space: Space, shape: tuple[int, ...], names: tuple[str, ...] | None
) -> Array:
    xp = space.xp
    if mean is None:
        return space.zeros(shape, space.dtype)
    if names is not None and hasattr(mean, "iloc"):  # a pandas Series is matched by name
        mean = open_frame(mean.to_frame().T, names=names, subject="mean").slice(0, 1).dense()[0]
    mean = _backend.transfer(_backend.detach(_backend.plain_array(mean)), space)
    if tuple(mean.shape) not in (shape, shape[-1:]):
        raise ValueError(f"mean has shape {tuple(mean.shape)}, but c calls for {shape}.")
    if not xp.all(xp.isfinite(mean)) or (
        _backend.space_of(mean).is_complex and not space.is_complex
    ):
        raise ValueError("mean must be finite, and real if c is.")
    return xp.astype(xp.broadcast_to(mean, shape), space.dtype, copy=True)
