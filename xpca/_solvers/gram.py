"""The Gram solver, for wide data: eigenpairs of the n×n matrix XXᴴ, carried over to the axes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from .. import _backend
from .._backend import Array
from .._linalg import diagonal, nonzero, orthonormalize
from .._sums import add_up
from . import _costs
from ._glance import seems_steep
from ._goal import Spectrum
from ._problem import Problem
from ._squared import solve_squared

LEAST_PASSES = 3  # for the mean, the matrix and the axes


class _Columns:
    """Xᴴ, a few of its rows at a time."""

    def __init__(self, problem: Problem, wide: bool) -> None:
        self._problem = problem
        data = self._data = problem.data
        assert problem.source.n_rows is not None
        self.space, self.dimension, self.trace = data.space, problem.source.n_rows, data.trace
        self.trim = data.trim
        self._wide = wide

    def _tiles(self) -> Iterator[Array]:
        space, data, source = self.space, self._data, self._problem.source
        self._problem.passes.spent += 1
        dtype = space.wide if self._wide else space.dtype
        real = space.wide_real if self._wide else space.real
        centring, weights = data.centring, source.row_weights()
        roots = None if weights is None else space.cast(space.xp.sqrt(weights), real)
        rest = (
            centring.rest if data.is_centred and (self._wide or not data.has_mild_offset) else None
        )
        start = 0
        for tile in source.column_tiles(_costs.gram_tile_columns(source)):
            columns = (..., slice(start, start + tile.shape[-1]))
            start += tile.shape[-1]
            if centring.gain is not None:
                tile = tile * space.cast(centring.gain[columns], real)
            if centring.shift is not None:
                tile = tile - space.cast(centring.shift[columns], dtype)
            if rest is not None:
                tile -= space.cast(rest[columns], dtype)
            if data.multiplier is not None:
                tile = tile * space.cast(data.multiplier[columns], real)
            yield space.adjoint(space.cast(tile if roots is None else tile * roots, dtype))

    def _gram(self, tiles: Iterator[Array]) -> Array:
        (upper,) = add_up(self.space, ((_backend.upper_products(self.space, t),) for t in tiles))
        return _backend.mirror(self.space, upper)

    def _times(self, vectors: Array) -> Iterator[Array]:
        vectors = self.space.cast(vectors, self.space.wide if self._wide else self.space.dtype)
        return (tile @ vectors for tile in self._tiles())

    def scatter(self) -> tuple[Array, Array]:
        space, matrix = self.space, self._gram(self._tiles())
        return matrix, diagonal(space, matrix) * (space.wide_eps if self._wide else space.eps)

    def measure(self, basis: Array, wants_images: bool) -> tuple[Array, None]:
        return self._gram(self._times(basis)), None

    def axes(self, left_vectors: Array) -> Array:
        space = self.space
        left_vectors = left_vectors / space.xp.sqrt(nonzero(space, self.trace))
        unscaled = _backend.join_rows(space, self._times(left_vectors), self._data.dimension)
        # In order of size, this also clears each axis of what it caught from larger ones.
        return orthonormalize(space, unscaled, self._problem.rng)


def solve(problem: Problem) -> Spectrum:
    assert problem.source.n_rows is not None
    is_last_chance = problem.passes.left + problem.has_read <= LEAST_PASSES
    wide = problem.source.space.can_widen and (
        is_last_chance
        or _costs.prefers_wide(problem, problem.source.n_rows)
        or seems_steep(problem)
    )
    spectrum = solve_squared(problem, lambda wide: _Columns(problem, wide), wide, reserved_passes=1)
    axes = _Columns(problem, wide=False).axes(spectrum.vectors[..., : spectrum.count])
    return replace(spectrum, vectors=axes)
