"""A dense array or a sparse matrix in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from .._backend import Array
from .._blocks import Block
from ._base import Source

T = TypeVar("T")


class ArraySource(Source):
    block: Block
    has_columns = True

    def __init__(self, block: Block) -> None:
        self.block = block
        self.space = block.space
        self.leading = block.shape[:-2]
        self.n_rows, self.n_features = block.shape[-2:]
        self.feature_names = block.origin.feature_names
        if block.is_sparse:
            self.stored_share = block.stored_per_row / self.n_features

    def reduce(
        self, function: Callable[[Block], T | None], merge: Callable[[T, T], T], pairwise: bool
    ) -> T | None:
        return function(self.block) if self.n_rows else None

    def column_tiles(self, columns: int) -> Iterator[Array]:
        return self.block.column_tiles(columns)

    def row_weights(self) -> Array | None:
        return self.block.weights
