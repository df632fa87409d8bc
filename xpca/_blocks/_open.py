"""From what the user holds in memory to a block, with the checks on its shape and weights."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from .. import _backend
from .._backend import Array, Csr, Space, space_of
from ._base import Block, Origin, unravel
from ._dense import DenseBlock
from ._sparse import SparseBlock

_NOWHERE = Origin()


def check_axes(shape: tuple[int, ...], leading_axes: str | None, subject: str = "The data") -> None:
    if len(shape) < 2:
        raise ValueError(
            f"{subject} is {len(shape)}-D, with shape {shape}, but must be 2-D: (rows, features). "
            "Use x[:, None] for one feature or x[None, :] for one row."
        )
    if len(shape) > 2 and leading_axes is None:
        raise ValueError(
            f'{subject} has shape {shape}. Pass leading_axes="pool" if all leading axes are rows, '
            'or leading_axes="batch" for one fit of each matrix.'
        )
    if shape[-1] == 0 or (leading_axes == "batch" and 0 in shape[:-2]):
        raise ValueError(f"{subject} is empty, with shape {shape}. It needs a column at least.")


def open_block(
    x: Any,
    weights: Any = None,
    leading_axes: str | None = None,
    origin: Origin = _NOWHERE,
    subject: str = "The data",
) -> Block:
    """A block over a dense array or a sparse matrix. `weights` has the shape of `x[..., 0]`."""
    is_dense = not _backend.is_sparse(x)
    x = _backend.plain_array(x) if is_dense else x
    shape = tuple(x.shape)
    check_axes(shape, leading_axes, subject)
    if not is_dense:
        if len(shape) > 2:
            raise ValueError(f"{subject} is sparse with shape {shape}; reshape it to 2-D.")
        matrix = Csr.of(x)
        space = matrix.space
        return SparseBlock(space, matrix, open_weights(weights, space, shape[:-1]), origin)
    space = space_of(x)
    if len(shape) == 2 or leading_axes == "batch":
        return DenseBlock(space, x, open_weights(weights, space, shape[:-1]), origin)
    if weights is not None:
        n_rows = math.prod(shape[:-1])
        rows = (n_rows,) if len(_backend.plain_array(weights).shape) == 1 else shape[:-1]
        weights = space.xp.reshape(open_weights(weights, space, rows), (n_rows, 1))
    origin = replace(origin, pooled_shape=shape[:-1] if len(origin.labels) < 2 else ())
    return DenseBlock(space, _backend.flatten_rows(x), weights, origin)


def open_weights(
    weights: Any, space: Space, rows: tuple[int, ...], first_row: int = 0
) -> Array | None:
    """Checked weights (*rows, 1) on the data's device. A stack may share one vector of them."""
    if weights is None:
        return None
    xp = space.xp
    weights = _backend.detach(_backend.plain_array(weights))
    if space_of(weights).is_complex:
        raise TypeError("weights must be real numbers, not complex ones.")
    if tuple(weights.shape) not in (rows, rows[-1:]):
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but the data needs {rows}: "
            "give one weight for each row."
        )
    with _backend.precise(space):
        weights = space.cast(_backend.transfer(weights, space), space.wide_real)
        largest = space.largest**0.45  # leaves room for the squares that they multiply
        bad = ~((weights <= largest) & (weights >= 0))
        if xp.any(bad):
            flat = int(xp.argmax(xp.astype(xp.reshape(bad, (-1,)), xp.int8)))
            index = unravel(flat, tuple(weights.shape))
            place = ", ".join(map(str, [index[0] + first_row, *index[1:]]))
            raise ValueError(
                f"weights must be below {largest:.0e} and not negative, but row {place} "
                f"has {float(weights[tuple(index)])}. Use 0 to leave a row out."
            )
        return xp.broadcast_to(weights, rows)[..., None]
