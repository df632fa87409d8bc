"""From rows to scores and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _backend
from .._backend import Array, Space
from .._blocks import Block, DenseBlock, SparseBlock
from .._parameters import Parameters


def by_tiles(block: Block, function: Callable[[Block], Array], rows: int | None = None) -> Array:
    """`function` of each tile, (..., r, m), joined. By default a tile may be made dense."""
    rows = rows or block.rows_in(block.space.machine.thin_product_bytes)
    # The gradient of every slice would be as large as the whole.
    is_recorded = isinstance(block, DenseBlock) and _backend.needs_gradient(block.values)
    if is_recorded or block.n_rows <= rows:
        return function(block.slice(0, block.n_rows))
    return _backend.join_rows(block.space, block.map_tiles(function, rows), block.n_rows)


def centred(parameters: Parameters, tile: Block) -> Block:
    return tile.shifted(parameters.mean[..., None, :], None, tile.space.dtype)


def standardised(parameters: Parameters, tile: Block) -> Array:
    """The rows, dense, in the units of the analysis."""
    rows = tile.space.cast(centred(parameters, tile).dense(), tile.space.dtype)
    return rows / parameters.scale[..., None, :] if parameters.is_scaled else rows


def projection(parameters: Parameters, whiten: bool) -> Array:
    """(..., d, k): takes centred rows to scores."""
    matrix = parameters.space.adjoint(parameters.components)
    if parameters.is_scaled:
        matrix = matrix / parameters.scale[..., None]
    return matrix * parameters.whitening()[..., None, :] if whiten else matrix


def restoration(parameters: Parameters, whiten: bool) -> Array:
    """(..., k, d): takes scores to centred rows."""
    matrix = parameters.components
    if parameters.is_scaled:
        matrix = matrix * parameters.scale[..., None, :]
    return matrix * parameters.deviations[..., None] if whiten else matrix


def scores(parameters: Parameters, block: Block, whiten: bool = False) -> Array:
    space, count = block.space, parameters.n_components
    matrix = space.cast(projection(parameters, whiten), space.dtype)
    rows = block.product_rows(space.machine.elementwise_bytes, count)
    if isinstance(block, SparseBlock):
        return by_tiles(block, _sparse_scorer(parameters, space, matrix), rows)
    if block.n_rows > rows and not _backend.needs_gradient(block.dense()):
        matrix = _backend.pad_to_quick_width(space, matrix)
    return by_tiles(block, lambda tile: centred(parameters, tile).times(matrix)[..., :count], rows)


def _sparse_scorer(parameters: Parameters, space: Space, matrix: Array) -> Callable[[Any], Array]:
    matrix, mean = _backend.contiguous(matrix), parameters.mean[None, :]
    if not space.xp.all(space.xp.abs(mean) / parameters.scale <= parameters.feature_deviations):
        matrix = space.cast(matrix, space.wide)
        return lambda tile: space.cast(centred(parameters, tile).times(matrix), space.dtype)
    # No mean is over a deviation from zero, so nothing cancels when it is taken from the product.
    owed = space.cast(space.cast(mean, space.wide) @ space.cast(matrix, space.wide), space.dtype)
    return lambda tile: space.cast(tile.for_row_sums().times(matrix), space.dtype) - owed


def restore(parameters: Parameters, block: Block, whiten: bool = False) -> Array:
    """Rows in the original units, from a block of scores."""
    whole = block.slice(0, block.n_rows).shifted(None, None, block.space.dtype)
    return whole.times(restoration(parameters, whiten)) + parameters.mean[..., None, :]


def reconstruct(parameters: Parameters, block: Block) -> Array:
    matrix = block.space.cast(restoration(parameters, False), block.space.dtype)
    return scores(parameters, block) @ matrix + parameters.mean[..., None, :]
