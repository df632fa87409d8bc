"""Data with missing cells: what its columns hold, and a view of it that plain PCA can read."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from .._accuracy import is_null
from .._backend import Array, Space
from .._blocks import Block, DenseBlock
from .._linalg import nonzero
from .._options import Options
from .._sources import Source
from .._sums import fold
from .posterior import split_missing

T = TypeVar("T")


@dataclass(frozen=True)
class Columns:
    """The fit works on `(rows − shift) · gain`, whose largest column has a size near 1.

    Arrays are wide rows, (1, d) or (1, 1). Rows with no observed cell are not counted.
    """

    rows: int
    weight: Array
    weights: Array  # of the observed cells of each column
    shift: Array
    scale: Array
    size: Array
    gain: Array  # 1 / unit, but zero for a constant column
    deviations: Array  # about the shift, after the gain
    is_centred: bool
    is_scaled: bool

    @property
    def unit(self) -> Array:
        return self.scale * self.size


class _Observed(NamedTuple):
    rows: Array
    weight: Array
    weights: Array
    mean: Array
    deviation: Array  # with no correction for the mean


def describe_columns(source: Source, options: Options) -> Columns:
    """One pass."""
    observed = source.reduce(_observe, partial(_merge, source.space), pairwise=True)
    if observed is None:
        raise ValueError("The data is empty: it has no rows, or none with any weight.")
    space, xp = source.space, source.space.xp
    _, weight, weights, mean, deviation = observed
    _check_observed(source, weights, options.ddof if options.scale else 0)
    is_constant = is_null(space, deviation, xp.abs(mean))
    deviation = xp.where(is_constant, 0.0, deviation)
    scale = xp.ones_like(deviation)
    if options.scale:
        scale = nonzero(space, deviation * xp.sqrt(weights / (weights - float(options.ddof))))
    shift = mean if options.center else xp.zeros_like(mean)
    sizes = xp.hypot(deviation, mean - shift) / scale
    size = nonzero(space, xp.max(sizes, axis=-1, keepdims=True))
    gain = space.cast(sizes > 0, size.dtype) / scale / size
    return Columns(
        rows=int(observed.rows),
        weight=weight,
        weights=weights,
        shift=shift,
        scale=scale,
        size=size,
        gain=gain,
        deviations=sizes / size,
        is_centred=bool(options.center),
        is_scaled=bool(options.scale),
    )


def _check_observed(source: Source, weights: Array, ddof: float) -> None:
    xp, names = source.space.xp, source.feature_names
    column = int(xp.argmin(weights))
    least = float(weights[0, column])
    if least > ddof:
        return
    place = f"column {column}" + ("" if names is None else f" ({names[column]!r})")
    if least == 0:
        raise ValueError(f"The data has no observed value in {place}: all is missing. Drop it.")
    raise ValueError(
        f"The data has {least:g} observed value(s) in {place}, but scale=True needs more than "
        f"ddof={ddof}. Drop that column, or lower ddof."
    )


def _observe(block: Block) -> _Observed | None:
    space, xp = block.space, block.space.xp
    tiles = block.tiles(block.rows_in(space.machine.elementwise_bytes // 2))
    observed = fold(map(_observe_tile, tiles), partial(_merge, space), pairwise=True)
    if observed is not None and not xp.all(xp.isfinite(observed.deviation)):
        block.check_finite("", allow_nan=True)
    return observed


def _observe_tile(tile: Block) -> _Observed:
    space, xp = tile.space, tile.space.xp
    values = space.cast(tile.dense(), space.wide)
    is_seen = ~xp.isnan(values)
    if tile.weights is not None:
        is_seen = is_seen & (tile.weights > 0)
    seen = tile.weighted(space.cast(is_seen, space.wide))
    weights = xp.sum(seen, axis=0, keepdims=True)
    shares = seen / nonzero(space, weights)
    # From one of its own values, a constant column differs by exactly zero.
    top = xp.max(xp.where(is_seen, values, -math.inf), axis=0, keepdims=True)
    top = xp.where(weights > 0, top, 0.0)
    values = xp.where(is_seen, values - top, 0.0)
    reach = nonzero(space, -xp.min(values, axis=0, keepdims=True))
    values = values / reach
    offset = xp.sum(values * shares, axis=0, keepdims=True)
    deviation = xp.sqrt(xp.sum((values - offset) ** 2 * shares, axis=0, keepdims=True))
    row_weights = xp.max(seen, axis=1, keepdims=True)
    weight = xp.sum(row_weights, axis=0, keepdims=True)
    rows = xp.count_nonzero(row_weights)
    return _Observed(rows, weight, weights, top + offset * reach, deviation * reach)


def _merge(space: Space, a: _Observed, b: _Observed) -> _Observed:
    xp, weights = space.xp, a.weights + b.weights
    ours, theirs = a.weights / nonzero(space, weights), b.weights / nonzero(space, weights)
    step = b.mean - a.mean
    within = xp.hypot(a.deviation * xp.sqrt(ours), b.deviation * xp.sqrt(theirs))
    deviation = xp.hypot(within, step * xp.sqrt(ours * theirs))
    mean = a.mean + step * theirs
    return _Observed(a.rows + b.rows, a.weight + b.weight, weights, mean, deviation)


class ZeroFilled(Source):
    """The rows in the units of `Columns`, with zeros for missing cells, a tile at a time."""

    def __init__(self, source: Source, columns: Columns) -> None:
        self._source, self._columns = source, columns
        self.space, self.read_rate = source.space, source.read_rate
        self.n_rows, self.n_features = source.n_rows, source.n_features

    def reduce(
        self, function: Callable[[Block], T | None], merge: Callable[[T, T], T], pairwise: bool
    ) -> T | None:
        of_block = partial(_reduce_filled, self._columns, function, merge, pairwise)
        return self._source.reduce(of_block, merge, pairwise)


def _reduce_filled(
    columns: Columns,
    function: Callable[[Block], T | None],
    merge: Callable[[T, T], T],
    pairwise: bool,
    block: Block,
) -> T | None:
    space = block.space

    def of_tile(tile: Block) -> T | None:
        rows = (space.cast(tile.dense(), space.wide) - columns.shift) * columns.gain
        rows, seen = split_missing(space, space.cast(rows, space.dtype))
        is_counted = space.xp.max(seen, axis=1, keepdims=True)
        weights = tile.weights
        if not space.xp.all(is_counted > 0):
            weights = tile.weighted(space.cast(is_counted, space.wide_real))
        return function(DenseBlock(space, rows, weights, tile.origin))

    tiles = block.tiles(block.rows_in(space.machine.thin_product_bytes))
    return fold(map(of_tile, tiles), merge, pairwise)
