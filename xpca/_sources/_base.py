"""The protocol between data and solvers: map a function over the blocks, and merge."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from .._backend import Array, Space
from .._blocks import Block
from .._statistics import Form, Statistics, gather, merge

T = TypeVar("T")


class NoRowsError(ValueError):
    """Data with no rows and no width: an error, except as one shard among several."""


@dataclass(frozen=True)
class Reading:
    """The arguments of `fit` that say how to read the data."""

    weights: Any = None
    leading_axes: str | None = None
    drop_missing: bool = False
    progress: bool | None = None


class Source(ABC):
    space: Space
    n_features: int
    n_rows: int | None = None  # None while unknown
    leading: tuple[int, ...] = ()  # the shape of a stack of fits
    feature_names: tuple[str, ...] | None = None
    block: Block | None = None  # all the rows, if they are in memory
    is_replayable: bool = True
    has_columns: bool = False  # whether `column_tiles` works
    # For the cost model:
    stored_share: float | None = None  # of the cells, if the data is sparse
    read_rate: float = math.inf  # bytes per second

    @abstractmethod
    def reduce(
        self, function: Callable[[Block], T | None], merge: Callable[[T, T], T], pairwise: bool
    ) -> T | None:
        """One pass: `function` of every block that has rows, merged. None results are skipped.

        Both callables pickle, and need the `precise` guard around them. `pairwise` asks that
        results of like size be merged, as in a tree.
        """

    def summarise(self, form: Form, wide: bool) -> Statistics | None:
        pairwise = form == "factor" or not self.space.has_float64
        return self.reduce(partial(gather, form=form, wide=wide), merge, pairwise)

    def head(self) -> Block | None:
        """The first rows of a source that cannot be replayed, without using them up."""
        return None

    def column_tiles(self, columns: int) -> Iterator[Array]:
        """All rows of a few columns at a time: dense, unweighted, in the space's dtype."""
        raise NotImplementedError

    def row_weights(self) -> Array | None:
        """The weights (..., n, 1) that go with `column_tiles`."""
        raise NotImplementedError
