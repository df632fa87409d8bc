"""What every block of rows offers."""

from __future__ import annotations

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from .._backend import Array, Space

T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """Where a block's rows came from, so that an error can point at one."""

    first_row: int = 0
    # (row of this block, label such as "batch 3"): each label counts its rows from zero.
    labels: tuple[tuple[int, str], ...] = ()
    pooled_shape: tuple[int, ...] = ()
    feature_names: tuple[str, ...] | None = None
    row_step: int = 1

    def describe(self, row: int, column: int) -> str:
        row = self.first_row + row * self.row_step
        label = ""
        if self.labels:
            start, name = self.labels[bisect.bisect(self.labels, row, key=lambda x: x[0]) - 1]
            row, label = row - start, f"{name}, "
        place = f"{label}row {row}, column {column}"
        if self.feature_names is not None:
            place += f" ({self.feature_names[column]!r})"
        if self.pooled_shape:
            place += f", that is x{[*unravel(row, self.pooled_shape), column]}"
        return place


def unravel(flat: int, shape: tuple[int, ...]) -> list[int]:
    return [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


class Block(ABC):
    """Rows (..., r, d) with optional weights (..., r, 1). Leading axes are separate fits.

    A block may be as large as the data, so it is worked on in tiles, which are blocks too. The
    arithmetic methods are for tiles, once `shifted` has given them a floating dtype.
    """

    space: Space
    shape: tuple[int, ...]
    dtype: Any  # as stored
    weights: Array | None
    origin: Origin
    is_sparse: bool = False

    @property
    def n_rows(self) -> int:
        return self.shape[-2]

    @property
    def stored_per_row(self) -> float:
        """Values held for one row of every fit."""
        return math.prod(self.shape[:-2]) * self.shape[-1]

    @property
    def is_viewed(self) -> bool:
        """Whether a tile can be multiplied where it lies, and so takes no memory."""
        return False

    def count_rows(self) -> int:
        """Rows that have any weight; the most in any fit of a stack."""
        if self.weights is None or self.n_rows == 0:
            return self.n_rows
        xp = self.space.xp
        return int(xp.max(xp.count_nonzero(self.weights, axis=-2)))

    def rows_in(self, size: int, least: int = 16) -> int:
        """How many dense rows make a tile of `size` bytes."""
        rows = size // max(1, math.prod(self.shape[:-2]) * self.shape[-1] * self.space.itemsize)
        rows = max(least, rows)
        return rows - rows % 256 if rows > 512 else rows

    def product_rows(self, size: int, width: int) -> int:
        """Rows of a tile that is to be multiplied by `width` vectors."""
        return self.rows_in(size, least=max(64, min(2 * width, 2048)))

    def tiles(self, rows: int) -> Iterator[Block]:
        for start in range(0, self.n_rows, rows):
            yield self.slice(start, min(start + rows, self.n_rows))

    def map_tiles(self, function: Callable[[Block], T], rows: int) -> Iterator[T]:
        return map(function, self.tiles(rows))

    def weighted(self, per_row: Array) -> Array:
        """`per_row` (..., r, m) times the weights."""
        return per_row if self.weights is None else per_row * self._weights_as(per_row)

    def root_weighted(self, per_row: Array) -> Array:
        if self.weights is None:
            return per_row
        return per_row * self.space.xp.sqrt(self._weights_as(per_row))

    def _weights_as(self, like: Array) -> Array:
        space = self.space
        is_wide = like.dtype in (space.wide, space.wide_real)
        return space.cast(self.weights, space.wide_real if is_wide else space.real)

    def check_finite(self, advice: str, allow_nan: bool = False) -> None:
        """Raises at the first cell that is NaN or infinite."""
        found = self._find_bad_cell(allow_nan)
        if found is not None:
            (*fit, row, column), is_nan = found
            place = (f"fit {fit}, " if fit else "") + self.origin.describe(row, column)
            if is_nan:
                raise ValueError(f"The data has a NaN at {place}. {advice}")
            raise ValueError(f"The data has an infinity (inf) at {place}. Remove or replace it.")

    def is_near_zero(self, typical_row: Array) -> bool:
        """Whether the mean seems so small beside the spread that the rows need no shift."""
        return False

    @abstractmethod
    def _find_bad_cell(self, allow_nan: bool) -> tuple[list[int], bool] | None:
        """The cell's index, and whether it is NaN."""

    @abstractmethod
    def slice(self, start: int, stop: int) -> Block: ...

    @abstractmethod
    def column_tiles(self, columns: int) -> Iterator[Array]:
        """All rows of a few columns at a time: dense, unweighted, in the space's dtype."""

    @abstractmethod
    def without_missing(self) -> Block:
        """The block in which rows that hold a NaN have no weight."""

    @abstractmethod
    def typical_row(self, gain: Array | None) -> Array:
        """A cheap estimate (..., 1, d) of the mean of `rows · gain`."""

    @abstractmethod
    def peaks(self) -> Array:
        """The size (..., 1, d) of each column: its largest entry, or within a modest factor."""

    @abstractmethod
    def shifted(self, shift: Array | None, gain: Array | None, dtype: Any) -> Block:
        """`rows · gain − shift`, in at least the precision of `dtype`."""

    @abstractmethod
    def dense(self) -> Array: ...

    @abstractmethod
    def sums(self) -> Array:
        """Weighted column sums, (..., 1, d)."""

    @abstractmethod
    def squares(self) -> Array:
        """Weighted sums of squares, (..., 1, d)."""

    @abstractmethod
    def scatter(self) -> Array:
        """The weighted XᴴX, right on and above the diagonal."""

    @abstractmethod
    def times(self, vectors: Array) -> Array:
        """X·vectors, unweighted."""

    @abstractmethod
    def adjoint_times(self, per_row: Array) -> Array:
        """Xᴴ·per_row, unweighted."""
