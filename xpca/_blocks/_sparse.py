"""A block over a sparse matrix, centred without filling it in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._backend import Array, Csr, Space, map_in_threads
from .._sums import add_up
from ._base import Block, Origin
from ._dense import DenseBlock

T = TypeVar("T")

# Above this share of stored values, a dense product of a tile beats a sparse one.
_DENSE_PRODUCT_SHARE = 0.02
# A sparse product is one running sum, which drifts in float32 when it has more terms than this.
_LONGEST_NARROW_SUM = 1024


class SparseBlock(Block):
    """The rows `matrix − owed`, where `owed` (1, d) is subtracted only from products."""

    is_sparse = True

    def __init__(
        self,
        space: Space,
        matrix: Csr,
        weights: Array | None,
        origin: Origin,
        owed: Array | None = None,
    ) -> None:
        self.space = space
        self.matrix = matrix
        self.shape = matrix.shape
        self.dtype = matrix.values.dtype
        self.weights = weights
        self.origin = origin
        self._owed = owed

    @property
    def stored_per_row(self) -> float:
        return self.matrix.values.shape[0] / max(1, self.n_rows)

    def product_rows(self, size: int, width: int) -> int:
        # Every tile costs a (d, width) result, so it must hold enough values to be worth one.
        values = max(size // (2 * self.space.itemsize), 32 * self.shape[1])
        rows = max(1, int(values / max(self.stored_per_row, width, 1)))
        return _LONGEST_NARROW_SUM if 1 < rows / _LONGEST_NARROW_SUM < 8 else rows

    def slice(self, start: int, stop: int) -> SparseBlock:
        weights = None if self.weights is None else self.weights[start:stop, :]
        return SparseBlock(self.space, self.matrix.rows(start, stop), weights, self.origin)

    def map_tiles(self, function: Callable[[Block], T], rows: int) -> Iterator[T]:
        # Tiles that are small enough to be made dense leave the cores to BLAS.
        is_dense_work = rows <= self.rows_in(self.space.machine.thin_product_bytes)
        if rows >= self.n_rows or is_dense_work or not self.matrix.is_single_threaded:
            return super().map_tiles(function, rows)
        return map_in_threads(function, self.tiles(rows))

    def _sparse_tiles(self) -> Iterator[SparseBlock]:
        rows = self.product_rows(self.space.machine.thin_product_bytes, 1)
        for start in range(0, self.n_rows, rows):
            yield self.slice(start, min(start + rows, self.n_rows))

    def _has_long_rows(self) -> bool:
        return self.shape[1] > _LONGEST_NARROW_SUM and self.matrix.longest_row > _LONGEST_NARROW_SUM

    def _as(self, dtype: Any) -> Csr:
        return self.matrix.with_values(self.space.cast(self.matrix.values, dtype))

    def column_tiles(self, columns: int) -> Iterator[Array]:
        by_column, width = self._as(self.space.dtype).transposed(), self.shape[1]
        for start in range(0, width, columns):
            yield by_column.rows(start, min(start + columns, width)).to_dense().mT

    def _find_bad_cell(self, allow_nan: bool) -> tuple[list[int], bool] | None:
        xp, matrix = self.space.xp, self.matrix
        bad = xp.isinf(matrix.values) if allow_nan else ~xp.isfinite(matrix.values)
        if not xp.any(bad):
            return None
        entry = int(xp.argmax(xp.astype(bad, xp.int8)))
        row = int(xp.count_nonzero(matrix.starts <= entry)) - 1
        return [row, int(matrix.columns[entry])], bool(xp.isnan(matrix.values[entry]))

    def without_missing(self) -> SparseBlock:
        space, xp, matrix = self.space, self.space.xp, self.matrix
        missing = xp.isnan(matrix.values)
        if not xp.any(missing):
            return self
        ones = space.ones((self.shape[1], 1), space.wide_real)
        kept = matrix.with_values(space.cast(missing, space.wide_real)).times(ones) == 0
        values = xp.where(matrix.spread_over_rows(kept[:, 0]), matrix.values, 0)
        weights = self.weighted(space.cast(kept, space.wide_real))
        return SparseBlock(space, matrix.with_values(values), weights, self.origin)

    def _row_weights(self) -> Array:
        return self.weighted(self.space.ones((self.n_rows, 1), self.space.wide_real))

    def _column_totals(self, values: Array, per_row: Array) -> Array:
        matrix = self.matrix.with_values(values)
        return matrix.transposed_times(self.space.cast(per_row, values.dtype)).mT

    def _stored_weight(self, weights: Array) -> Array:
        """(1, d): the weight of the rows in which each column has a value."""
        ones = self.space.ones(self.matrix.values.shape, self.space.wide_real)
        return self._column_totals(ones, weights)

    def typical_row(self, gain: Array | None) -> Array:
        space = self.space
        tiles = (tile.shifted(None, gain, space.wide) for tile in self._sparse_tiles())
        (sums,) = add_up(space, ((tile.sums(),) for tile in tiles))
        return space.cast(sums / space.xp.sum(self._row_weights()), space.dtype)

    def peaks(self) -> Array:
        # The libraries share no column maximum. A sum of sizes is within a factor n of it.
        space, xp = self.space, self.space.xp
        sizes = xp.abs(space.cast(self.matrix.values, space.wide))
        totals = self._column_totals(sizes, space.cast(self._row_weights() > 0, sizes.dtype))
        return space.cast(xp.clip(totals, None, space.largest), space.real)

    def shifted(self, shift: Array | None, gain: Array | None, dtype: Any) -> SparseBlock:
        """Full columns are shifted in place of their stored values.

        Any other column holds a zero, so its mean is at most √r deviations from zero, and the
        wide dtype absorbs what cancels when its shift is subtracted from a product.
        """
        space, xp = self.space, self.space.xp
        has_long_columns = self.n_rows > _LONGEST_NARROW_SUM
        if space.can_widen and (shift is not None or has_long_columns or self._has_long_rows()):
            dtype = xp.result_type(dtype, space.wide)
        matrix = self._as(dtype)
        values, owed = matrix.values, None
        if gain is not None:
            values = values * matrix.spread_over_columns(space.cast(gain, dtype)[0, :])
        if shift is not None:
            owed = space.cast(shift, dtype)
            counted = space.cast(self._row_weights() > 0, space.wide_real)
            stored = self._stored_weight(counted)
            is_full = stored == xp.sum(counted)
            if xp.any(is_full):
                values = values - matrix.spread_over_columns(xp.where(is_full, owed, 0)[0, :])
                owed = xp.where(is_full, 0, owed)
        return SparseBlock(space, matrix.with_values(values), self.weights, self.origin, owed)

    def for_row_sums(self) -> SparseBlock:
        """The rows in a dtype that suffices for `times`, though not for sums down a column."""
        space = self.space
        dtype = space.wide if self._has_long_rows() else space.dtype
        return SparseBlock(space, self._as(dtype), self.weights, self.origin)

    def dense(self) -> Array:
        values = self.matrix.to_dense()
        return values if self._owed is None else values - self._owed

    def sums(self) -> Array:
        weights = self._row_weights()
        sums = self._column_totals(self.matrix.values, weights)
        return sums if self._owed is None else sums - self._owed * self.space.xp.sum(weights)

    def squares(self) -> Array:
        space, values, weights = self.space, self.matrix.values, self._row_weights()
        if self._owed is None:
            return self._column_totals(space.abs2(values), weights)
        # Stored values and zeros are centred apart, so that nothing cancels.
        centred = values - self.matrix.spread_over_columns(self._owed[0, :])
        zeros = space.xp.sum(weights) - self._stored_weight(weights)
        return self._column_totals(space.abs2(centred), weights) + space.abs2(self._owed) * zeros

    def scatter(self) -> Array:
        space, xp, matrix, owed = self.space, self.space.xp, self.matrix, self._owed
        weights = self._row_weights()
        total = xp.sum(weights)
        is_thin = self.stored_per_row < _DENSE_PRODUCT_SHARE * self.shape[1]
        if owed is None or not is_thin or xp.any(space.abs2(owed) * total > 4 * self.squares()):
            return DenseBlock(space, self.dense(), self.weights, self.origin).scatter()
        sums = self._column_totals(matrix.values, weights) - owed * (total / 2)
        if self.weights is not None:
            roots = matrix.spread_over_rows(xp.sqrt(weights[:, 0]))
            matrix = matrix.with_values(matrix.values * roots)
        left, right = xp.concat([owed, sums]), xp.concat([sums, owed])
        return matrix.inner_products() - space.adjoint(left) @ right

    def times(self, vectors: Array) -> Array:
        vectors = self.space.cast(vectors, self.matrix.values.dtype)
        product = self.matrix.times(vectors)
        return product if self._owed is None else product - self._owed @ vectors

    def adjoint_times(self, per_row: Array) -> Array:
        space = self.space
        product = space.conj(self.matrix.transposed_times(space.conj(per_row)))
        if self._owed is None:
            return product
        return product - space.adjoint(self._owed) * space.xp.sum(per_row, axis=0, keepdims=True)
