"""Building blocks that stop short of a decomposition."""

from __future__ import annotations

from functools import partial
from typing import Any

from . import _backend
from ._analysis.scores import by_tiles
from ._backend import Array
from ._blocks import Block
from ._linalg import nonzero, row_sum
from ._moments import open_input
from ._options import Options
from ._rows import RowMap
from ._solvers import Centring, Problem, check_fits_in_memory
from ._sources import Reading, open_source


def center(x: Any, *, scale: bool = False, ddof: float = 1) -> Any:
    """A copy of `x` (n, d) less its column means, and with `scale` over their deviations.

    A constant column becomes zeros. Leading axes are separate matrices.

    >>> import numpy as np, xpca
    >>> xpca.center(np.array([[1.0, 10], [3, 30]]))
    array([[ -1., -10.],
           [  1.,  10.]])
    """
    options = Options(scale=scale, ddof=ddof)
    source = open_source(x, Reading(leading_axes="batch" if _backend.is_array(x) else None))
    if not source.is_replayable:
        raise TypeError("center needs an array, not an iterator; Moments gives a stream's mean.")
    with _backend.precise(source.space):
        data = Problem(source, options if scale else Options(ddof=0)).data
        function = partial(_centred, data.centring, data.multiplier if scale else None)
    names, width = source.feature_names, source.n_features
    return RowMap(function, data.space, source.leading, width, names, width, names)(x)


def _centred(centring: Centring, multiplier: Array | None, block: Block) -> Array:
    space = block.space

    def centre(tile: Block) -> Array:
        rows = space.cast(
            tile.shifted(centring.shift, centring.gain, space.dtype).dense(), space.dtype
        )
        rows = rows - space.cast(centring.rest, space.dtype)
        if multiplier is not None:
            return rows * space.cast(multiplier, space.real)
        return rows if centring.gain is None else rows / space.cast(centring.gain, space.real)

    return by_tiles(block, centre)


def covariance(x: Any, *, ddof: float = 1, weights: Any = None) -> Array:
    """The (d, d) covariance XᴴX / (n − ddof) of the centred rows of anything that `fit` takes.

    Leading axes of an array are separate matrices.

    >>> import numpy as np, xpca
    >>> xpca.covariance(np.array([[1.0, 10], [3, 30]]))
    array([[  2.,  20.],
           [ 20., 200.]])
    """
    options = Options(ddof=ddof)
    source = open_input(x, Reading(weights, "batch" if _backend.is_array(x) else None))
    check_fits_in_memory(source, "A covariance")
    with _backend.precise(source.space):
        data = Problem(source, options).read("scatter")
        space, statistics = data.space, data.statistics
        matrix = statistics.matrix / data.dof
        if statistics.unit is not None:
            matrix = matrix * statistics.unit * statistics.unit.mT
        return space.cast((matrix + space.adjoint(matrix)) / 2, space.dtype)


def variance_explained(singular_values: Any, total: Any = None) -> Array:
    """Each squared singular value's share of `total`, by default of the sum of those squares.

    >>> import numpy as np, xpca
    >>> xpca.variance_explained(np.array([3.0, 1.0])).round(6)
    array([0.9, 0.1])
    """
    values = _backend.plain_array(singular_values)
    space = _backend.space_of(values)
    xp = space.xp
    if values.ndim == 0 or values.shape[-1] == 0 or space.is_complex:
        raise ValueError("singular_values must be a real vector with at least one entry.")
    with _backend.precise(space):
        values = space.cast(values, space.wide)
        if not xp.all(xp.isfinite(values) & (values >= 0)):
            raise ValueError("singular_values must be finite and not negative.")
        size = nonzero(space, xp.max(values, axis=-1, keepdims=True))
        squares = (values / size) ** 2
        whole = row_sum(space, squares)
        if total is not None:
            given = space.cast(_backend.transfer(_backend.plain_array(total), space), space.wide)
            given = given[..., None] / size / size
            if not xp.all(xp.isfinite(given) & (given >= whole * (1 - 1e-3))):
                raise ValueError(
                    "total must be finite, and at least the sum of the squared singular values: "
                    "it is the data's sum of squares, not its variance."
                )
            whole = given
        return space.cast(squares / nonzero(space, whole), space.dtype)
