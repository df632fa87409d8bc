"""How far rows lie from the centre within the components (T²), and from the components (Q)."""

from __future__ import annotations

from .._accuracy import is_null
from .._backend import Array
from .._blocks import Block
from .._linalg import nonzero, row_sum
from .._parameters import Parameters
from .scores import by_tiles, scores, standardised


def split_rows(parameters: Parameters, tile: Block) -> tuple[Array, Array]:
    """Scores (..., r, k), and residuals (..., r, d) in the units of the analysis."""
    space, rows = tile.space, standardised(parameters, tile)
    axes = space.cast(parameters.components, space.dtype)
    along = rows @ space.adjoint(axes)
    if parameters.n_components == parameters.n_features:
        return along, rows * 0  # NaN stays NaN, so that a bad cell is still found
    return along, rows - along @ axes


def squared_offset(parameters: Parameters, size: Array) -> Array:
    """(..., 1): the squared length of the mean over `size`, to which rounding is in proportion."""
    space = parameters.space
    varies = space.cast(parameters.feature_deviations > 0, space.real)
    return row_sum(space, (space.xp.abs(parameters.mean) * varies / parameters.scale / size) ** 2)


def has_residual(parameters: Parameters) -> Array:
    """(..., 1): whether the discarded components are more than rounding."""
    space, xp = parameters.space, parameters.space.xp
    total = nonzero(space, parameters.total_deviation)
    slots = max(1, parameters.n_slots - parameters.n_components)
    typical = xp.sqrt(parameters.discarded_share() / slots)
    offset = xp.sqrt(
        squared_offset(parameters, total) / min(parameters.n_slots, parameters.n_features)
    )
    return ~is_null(space, typical, offset, parameters.deviations[..., :1] / total)


def t_squared(parameters: Parameters, block: Block) -> Array:
    return row_sum(block.space, block.space.abs2(scores(parameters, block, whiten=True)))


def t_squared_contributions(parameters: Parameters, block: Block) -> Array:
    """The squares of the whitened row, turned back to the features, so that none is negative."""
    space = block.space
    axes = space.cast(parameters.components, space.dtype)
    return by_tiles(block, lambda tile: space.abs2(scores(parameters, tile, whiten=True) @ axes))


def q_contributions(parameters: Parameters, block: Block) -> Array:
    return by_tiles(block, lambda tile: block.space.abs2(split_rows(parameters, tile)[1]))


def q_residual(parameters: Parameters, block: Block) -> Array:
    # ‖x‖² − ‖scores‖² would be cheaper, but cancels when the components explain most of a row.
    return by_tiles(block, lambda tile: row_sum(block.space, q_contributions(parameters, tile)))
