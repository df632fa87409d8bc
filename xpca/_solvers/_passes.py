"""Counted passes over the rows, and the work that each kind of pass does on a block."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .. import _backend
from .._backend import Array
from .._blocks import Block
from .._linalg import row_sum
from .._sources import Source
from .._sums import Terms, add_terms, add_up


class Passes:
    def __init__(self, source: Source, cap: int | None) -> None:
        self.source = source
        self.spent = 0
        self._cap = (cap or math.inf) if source.is_replayable else 1

    @property
    def left(self) -> float:
        return self._cap - self.spent

    def add_up(self, terms: Callable[[Block], Terms]) -> Terms:
        self.spent += 1
        total = self.source.reduce(terms, add_terms, pairwise=not self.source.space.has_float64)
        assert total is not None
        return total


@dataclass(frozen=True)
class Centring:
    """A row is centred as `row · gain − shift − rest`; `rest` is taken from products."""

    gain: Array | None
    shift: Array | None
    rest: Array


def products(
    centring: Centring, vectors: Array, wants_images: bool, wants_gram: bool, block: Block
) -> Terms:
    """With Y = X·vectors: XᴴY and the upper part of YᴴY, whichever are wanted."""
    space, width = block.space, vectors.shape[-1]
    if not block.is_sparse and not wants_gram:
        vectors = _backend.pad_to_quick_width(space, vectors)
    owed = centring.rest @ space.cast(vectors, space.wide)

    def terms(tile: Block) -> Terms:
        tile = tile.shifted(centring.shift, centring.gain, space.dtype)
        scores = tile.times(vectors)
        scores -= space.cast(owed, scores.dtype)
        if tile.weights is not None:  # a row of no weight may hold values that overflow
            scores = space.xp.where(tile.weights > 0, scores, space.xp.zeros_like(scores))
        result: Terms = ()
        if wants_gram:
            result += (_backend.upper_products(space, tile.root_weighted(scores)),)
        if wants_images:
            scores = tile.weighted(scores)
            result += (tile.adjoint_times(scores), _backend.column_sums(space, scores))
        return result

    rows = block.product_rows(space.machine.thin_product_bytes, vectors.shape[-1])
    totals = add_up(space, block.map_tiles(terms, rows))
    if not wants_images:
        return totals
    *gram, images, sums = totals
    images -= space.adjoint(centring.rest) * sums
    return (*gram, images[..., :width])


def leftover(centring: Centring, multiplier: Array | None, axes: Array, block: Block) -> Terms:
    """The sum of squares of what the axes leave unexplained."""
    space = block.space
    terms = partial(
        _sparse_leftover if block.is_sparse else _dense_leftover, centring, multiplier, axes
    )
    rows = block.product_rows(space.machine.thin_product_bytes, axes.shape[-1])
    return add_up(space, block.map_tiles(terms, rows))


def _dense_leftover(
    centring: Centring, multiplier: Array | None, axes: Array, tile: Block
) -> Terms:
    space = tile.space
    rows = tile.shifted(centring.shift, centring.gain, space.wide).dense() - centring.rest
    if multiplier is not None:
        rows = rows * multiplier
    unexplained = rows - (rows @ axes) @ space.adjoint(axes)
    return (row_sum(space, _backend.column_squares(space, tile.root_weighted(unexplained))),)


def _sparse_leftover(
    centring: Centring, multiplier: Array | None, axes: Array, tile: Block
) -> Terms:
    """A difference in the wide dtype, as what is unexplained is dense."""
    space = tile.space
    mean = centring.rest if centring.shift is None else centring.rest + centring.shift
    tile = tile.shifted(mean, centring.gain, space.wide)
    squares = tile.squares()
    if multiplier is not None:
        squares, axes = squares * multiplier**2, axes * multiplier.mT
    explained = _backend.column_squares(space, tile.root_weighted(tile.times(axes)))
    return (row_sum(space, squares) - row_sum(space, explained),)
