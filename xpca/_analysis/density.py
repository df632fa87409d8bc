"""The model as a Gaussian (probabilistic PCA): likelihoods, and the values of missing cells.

Each component has its own variance, and the rest is spread evenly over the other directions.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from functools import partial

from .. import _backend
from .._accuracy import AccuracyWarning
from .._backend import Array, Space
from .._blocks import Block, DenseBlock
from .._linalg import diagonal, nonzero, positive_part, row_sum
from .._parameters import Parameters
from .diagnostics import has_residual, split_rows
from .posterior import FactorModel, split_missing
from .scores import by_tiles, standardised


def noise_deviation(parameters: Parameters) -> Array:
    """(..., 1): that of each of the d − k other directions; zero if it is only rounding."""
    space, directions = parameters.space, max(1, parameters.n_features - parameters.n_components)
    share = parameters.discarded_share() * space.cast(has_residual(parameters), space.real)
    return space.xp.sqrt(share / directions) * parameters.total_deviation


def log_likelihood(parameters: Parameters, block: Block) -> Array:
    """(..., r, 1) log densities in the original units; for an incomplete row, of its cells."""
    space, xp = block.space, block.space.xp
    noise = noise_deviation(parameters)[..., None]
    constant = _log_volume(parameters, noise[..., 0])[..., None]
    precision = space.cast(noise > 0, noise.dtype) / nonzero(space, noise)
    whitening = parameters.whitening()[..., None, :]

    def of_complete(tile: Block) -> Array:
        scores, residuals = split_rows(parameters, tile)
        distances = row_sum(space, space.abs2(scores * whitening))
        distances = distances + row_sum(space, space.abs2(residuals * precision))
        return (distances + constant) * -_half(parameters.space)

    if not parameters.accepts_missing:
        return by_tiles(block, of_complete)
    model, size, _ = _factor_model(parameters, space)

    def of_any(tile: Block) -> Array:
        rows, seen = _observed(parameters, model, size, tile)
        posterior, seen = model.posterior(rows, seen), space.real_part(seen)
        squares = row_sum(space, space.abs2(rows - posterior.means @ model.factors) * seen)
        cells = row_sum(space, seen)
        log_units = xp.log(space.cast(parameters.scale[..., None], seen.dtype)) + xp.log(size)
        misfit = model.misfit(posterior, squares, cells) + 2 * (seen @ log_units)
        marginal = space.cast((misfit + cells * math.log(2 * math.pi)) / -2, space.real)
        return xp.where(cells < rows.shape[-1], marginal, of_complete(_zero_filled(tile)))

    return by_tiles(block, of_any, model.tile_rows)


def _half(space: Space) -> float:
    """A complex number is two real ones, each with half its variance."""
    return 1.0 if space.is_complex else 0.5


def _log_volume(parameters: Parameters, noise: Array) -> Array:
    """(..., 1): log det 2πΣ, within the directions that have any variance."""
    space, xp = parameters.space, parameters.space.xp
    live, has_noise = space.cast(parameters.is_live(), space.real), noise > 0
    per_direction = math.log(math.pi / _half(space))
    directions = (parameters.n_features - parameters.n_components) * space.cast(
        has_noise, space.real
    )
    total = row_sum(
        space, (2 * xp.log(nonzero(space, parameters.deviations)) + per_direction) * live
    )
    total = total + directions * (2 * xp.log(nonzero(space, noise)) + per_direction)
    if not parameters.is_scaled:
        return total
    stretch = row_sum(space, xp.log(parameters.scale))
    if not xp.all(has_noise):  # only the span of the live axes is stretched
        largest = xp.max(parameters.scale, axis=-1, keepdims=True)
        axes = parameters.components.mT * (parameters.scale / largest)[..., None]
        lengths = xp.abs(diagonal(space, xp.linalg.qr(axes)[1]))[..., 0, :]
        within = row_sum(space, (xp.log(nonzero(space, lengths)) + xp.log(largest)) * live)
        spans_all = has_noise | (row_sum(space, live) == parameters.n_features)
        stretch = xp.where(spans_all, stretch, within)
    return total + 2 * stretch


def _factor_model(parameters: Parameters, space: Space) -> tuple[FactorModel, Array, Array]:
    """The Gaussian of the standardised rows over a size (..., 1, 1), and that size.

    A model without noise is lent a little, so that a row with fewer cells than factors can be
    solved. The last result (..., 1, 1) says where.
    """
    xp, wide = space.xp, space.wide_real
    size = space.cast(nonzero(space, parameters.deviations[..., :1]), wide)
    is_live = parameters.is_live()
    variances = (space.cast(parameters.deviations, wide) / size) ** 2 * space.cast(is_live, wide)
    noise = (space.cast(noise_deviation(parameters), wide) / size) ** 2
    if parameters.n_components == parameters.n_features:
        noise = variances[..., -1:]  # the same Gaussian, and better conditioned than with none
    smallest = xp.min(xp.where(is_live, variances, 1.0), axis=-1, keepdims=True)
    strengths = xp.sqrt(positive_part(space, variances - noise))
    # Far below the smallest variance, and if possible far above the rounding of the largest.
    is_lent, step = noise == 0, space.wide_eps ** (1 / 3)
    noise = xp.where(is_lent, step * xp.clip(smallest, None, step), noise)
    factors = space.cast(parameters.components, space.wide) * strengths[..., None]
    return FactorModel(space, factors, noise[..., None]), size[..., None], is_lent[..., None]


def _observed(
    parameters: Parameters, model: FactorModel, size: Array, tile: Block
) -> tuple[Array, Array]:
    space = tile.space
    rows, seen = split_missing(space, space.cast(standardised(parameters, tile), space.wide) / size)
    if not _backend.is_traced(seen) and model.is_left_to_rounding(seen):
        warnings.warn(
            "Some rows have no more observed cells than the model has components, and it has too "
            "little noise to settle them in this precision, so their results may be far off. "
            "Truncate to fewer components, fit with scale=True, or use a device with float64.",
            AccuracyWarning,
            stacklevel=2,
        )
    return rows, seen


def _values(tile: Block) -> Array:
    return tile.shifted(None, None, tile.space.dtype).dense()


def _zero_filled(tile: Block) -> Block:
    return DenseBlock(tile.space, split_missing(tile.space, _values(tile))[0], None, tile.origin)


def impute(parameters: Parameters, block: Block) -> Array:
    """(..., r, d) rows whose NaN cells hold their expectation, given the other cells."""
    # Multiplying gives a fresh array, with the leading axes of a stack.
    ones = parameters.space.ones((*parameters.leading, 1, 1), block.space.dtype)
    return on_completed(parameters, lambda tile: tile.dense() * ones, block)


def on_completed(parameters: Parameters, function: Callable[[Block], Array], block: Block) -> Array:
    """`function` of the imputed rows, a tile at a time."""
    space, xp = block.space, block.space.xp
    model, size, is_lent = _factor_model(parameters, space)
    may_be_lent = _backend.is_traced(is_lent) or xp.any(is_lent)
    fill = partial(_filled, parameters, model, size, is_lent if may_be_lent else None)

    def apply(tile: Block) -> Array:
        values = _values(tile)
        tile = DenseBlock(space, values, None, tile.origin)
        if _backend.is_traced(values) or xp.any(xp.isnan(values)):
            values = by_tiles(tile, fill, model.tile_rows)
        return function(DenseBlock(space, values, None, tile.origin))

    return by_tiles(block, apply)


def _filled(
    parameters: Parameters, model: FactorModel, size: Array, is_lent: Array | None, tile: Block
) -> Array:
    space, values = tile.space, tile.dense()
    rows, seen = _observed(parameters, model, size, tile)
    posterior = model.posterior(rows, seen)
    means = posterior.means
    if is_lent is not None:
        means = space.xp.where(is_lent, model.noiseless_means(posterior, rows, seen), means)
    expected = means @ model.factors * size
    expected = expected * parameters.scale[..., None, :] + parameters.mean[..., None, :]
    return space.xp.where(space.xp.isnan(values), space.cast(expected, space.dtype), values)
