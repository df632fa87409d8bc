"""Arrays that are read by slicing, such as those of h5py and zarr."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from .. import _backend
from .._backend import Array
from .._blocks import Block, Origin, check_axes, open_block, open_weights
from .._sums import fold
from ._base import Reading, Source
from ._progress import Progress

T = TypeVar("T")

_READ_BYTES = 32 * 2**20


def stored_blocks(
    x: Any, weights: Array | None = None, drop_missing: bool = False
) -> Iterator[Block]:
    """`x` along its first axis, in whole chunks where they are of a modest size."""
    shape = tuple(x.shape)
    inner = math.prod(shape[1:-1])
    step = max(1, _READ_BYTES // max(1, inner * shape[-1] * max(4, np.dtype(x.dtype).itemsize)))
    chunk = (getattr(x, "chunks", None) or (1,))[0]
    if isinstance(chunk, int) and chunk <= 4 * step:
        step = max(chunk, step - step % chunk)
    for start in range(0, max(1, shape[0]), step):
        stop = min(start + step, shape[0])
        block = open_block(x[start:stop], leading_axes="pool", origin=Origin(start * inner))
        block.origin = replace(block.origin, pooled_shape=shape[:-1] if len(shape) > 2 else ())
        if weights is not None:
            block.weights = weights[start * inner : stop * inner, :]
        yield block.without_missing() if drop_missing else block


class StoredSource(Source):
    read_rate = 1e9

    def __init__(self, x: Any, reading: Reading) -> None:
        shape = tuple(x.shape)
        check_axes(shape, reading.leading_axes)
        if len(shape) > 2 and reading.leading_axes == "batch":
            raise ValueError('leading_axes="batch" needs the stack in memory; pass x[:].')
        self._x = x
        self._drop_missing = reading.drop_missing
        self._progress = Progress(reading.progress)
        self.space = _backend.space_of(_backend.plain_array(x[0:0]))
        self.n_rows, self.n_features = math.prod(shape[:-1]), shape[-1]
        self.has_columns = len(shape) == 2 and not reading.drop_missing
        self._weights = None
        if reading.weights is not None:
            weights = _backend.plain_array(reading.weights)
            if tuple(weights.shape) == shape[:-1]:
                weights = _backend.space_of(weights).xp.reshape(weights, (-1,))
            self._weights = open_weights(weights, self.space, (self.n_rows,))

    def reduce(
        self, function: Callable[[Block], T | None], merge: Callable[[T, T], T], pairwise: bool
    ) -> T | None:
        def results() -> Iterator[T | None]:
            with self._progress.bar(self.n_rows) as advance:
                for block in stored_blocks(self._x, self._weights, self._drop_missing):
                    yield function(block) if block.n_rows else None
                    advance(block.n_rows)

        return fold(results(), merge, pairwise)

    def column_tiles(self, columns: int) -> Iterator[Array]:
        with self._progress.bar(self.n_features, "columns") as advance:
            for start in range(0, self.n_features, columns):
                tile = self._x[:, start : min(start + columns, self.n_features)]
                yield self.space.cast(_backend.plain_array(tile), self.space.dtype)
                advance(tile.shape[1])

    def row_weights(self) -> Array | None:
        return self._weights
