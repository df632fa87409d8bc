"""A block over a dense array."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .. import _backend
from .._backend import Array, Space
from .._linalg import nonzero, row_sum
from ._base import Block, Origin, unravel

_ALL = slice(None)


class DenseBlock(Block):
    """`values` keep the user's dtype and strides. They are only ever sliced, never written."""

    def __init__(
        self,
        space: Space,
        values: Array,
        weights: Array | None,
        origin: Origin,
        kept: Array | None = None,
    ) -> None:
        self.space = space
        self.values = values
        self.shape = tuple(values.shape)
        self.dtype = values.dtype
        self.weights = weights
        self.origin = origin
        self._kept = kept  # (..., r, 1); other rows read as zeros

    @property
    def is_viewed(self) -> bool:
        return _backend.is_blas_ready(self.values)

    def _read(self, rows: slice, columns: slice = _ALL) -> Array:
        values = self.values[..., rows, columns]
        if self._kept is None:
            return values
        return self.space.xp.where(
            self._kept[..., rows, :], values, self.space.xp.zeros_like(values)
        )

    def _rows(self, rows: slice) -> DenseBlock:
        weights = None if self.weights is None else self.weights[..., rows, :]
        return DenseBlock(self.space, self._read(rows), weights, self.origin)

    def slice(self, start: int, stop: int) -> DenseBlock:
        return self._rows(slice(start, stop))

    def every(self, step: int) -> DenseBlock:
        """A sample of rows from all over the block."""
        sample = self._rows(slice(None, None, step))
        sample.origin = replace(self.origin, row_step=step)
        return sample

    def _float_tiles(self) -> Iterator[Array]:
        for tile in self.tiles(self.rows_in(self.space.machine.elementwise_bytes)):
            yield self.space.cast(tile.dense(), self.space.dtype)

    def column_tiles(self, columns: int) -> Iterator[Array]:
        width = self.shape[-1]
        for start in range(0, width, columns):
            tile = self._read(_ALL, slice(start, min(start + columns, width)))
            yield self.space.cast(tile, self.space.dtype)

    def _find_bad_cell(self, allow_nan: bool) -> tuple[list[int], bool] | None:
        xp, start = self.space.xp, 0
        for values in self._float_tiles():
            bad = xp.isinf(values) if allow_nan else ~xp.isfinite(values)
            if xp.any(bad):
                flat = int(xp.argmax(xp.astype(xp.reshape(bad, (-1,)), xp.int8)))
                index = unravel(flat, tuple(values.shape))
                is_nan = bool(xp.isnan(values[tuple(index)]))
                index[-2] += start
                return index, is_nan
            start += values.shape[-2]
        return None

    def without_missing(self) -> DenseBlock:
        if self.n_rows == 0:
            return self
        space, xp = self.space, self.space.xp
        parts = [~xp.any(xp.isnan(tile), axis=-1, keepdims=True) for tile in self._float_tiles()]
        kept = xp.concat(parts, axis=-2)
        if xp.all(kept):
            return self
        weights = self.weighted(space.cast(kept, space.wide_real))
        return DenseBlock(space, self.values, weights, self.origin, kept)

    def _sample(self) -> DenseBlock:
        # With 2√n rows, an outlier among them moves the mean by less than it moves the spread.
        return self._rows(slice(None, None, max(1, math.isqrt(self.n_rows) // 2)))

    def is_near_zero(self, typical_row: Array) -> bool:
        space = self.space
        if self.weights is not None or self.n_rows <= self.rows_in(space.machine.elementwise_bytes):
            return False  # not worth the look
        sample = self._sample().shifted(typical_row, None, space.dtype)
        xp, offsets, spreads = space.xp, space.abs2(typical_row) * sample.n_rows, sample.squares()
        # Without the shift, rounding errors at most double overall, and stay small in each column.
        is_near = (offsets <= 7 * spreads) & (row_sum(space, offsets) <= row_sum(space, spreads))
        return bool(xp.all(is_near))

    def typical_row(self, gain: Array | None) -> Array:
        space = self.space
        sample = self._sample()
        values = sample.shifted(None, gain, space.dtype).values
        if sample.weights is None:
            first = values[..., :1, :]  # makes the estimate exact in a constant column
            return first + space.xp.sum(values - first, axis=-2, keepdims=True) / sample.n_rows
        total = space.xp.sum(sample.weights, axis=-2, keepdims=True)
        shares = space.cast(sample.weights / nonzero(space, total), space.dtype).mT
        first = shares @ values
        return first + shares @ (values - first)

    def peaks(self) -> Array:
        xp = self.space.xp
        peaks = []
        for tile in self.tiles(self.rows_in(self.space.machine.thin_product_bytes)):
            sizes = xp.abs(self.space.cast(tile.dense(), self.space.dtype))
            if tile.weights is not None:
                sizes = sizes * self.space.cast(tile.weights > 0, sizes.dtype)
            peaks.append(xp.max(sizes, axis=-2, keepdims=True))
            peaks = [xp.max(xp.concat(peaks, axis=-2), axis=-2, keepdims=True)]
        return peaks[0]

    def shifted(self, shift: Array | None, gain: Array | None, dtype: Any) -> DenseBlock:
        space, values = self.space, self.values
        if shift is None or values.dtype != space.dtype:  # else the subtraction converts
            values = space.cast(values, dtype)
        if gain is not None:
            values = values * space.cast(gain, dtype)
        if shift is not None:
            values = _backend.subtract_row(values, space.cast(shift, dtype))
        else:
            values = _backend.for_products(values)
        return DenseBlock(space, values, self.weights, self.origin)

    def dense(self) -> Array:
        return self.values

    def sums(self) -> Array:
        return _backend.column_sums(self.space, self.weighted(self.values))

    def squares(self) -> Array:
        return _backend.column_squares(self.space, self.root_weighted(self.values))

    def scatter(self) -> Array:
        return _backend.upper_products(self.space, self.root_weighted(self.values))

    def times(self, vectors: Array) -> Array:
        return self.values @ self.space.cast(vectors, self.values.dtype)

    def adjoint_times(self, per_row: Array) -> Array:
        return _backend.inner_products(self.space, self.values, per_row)
