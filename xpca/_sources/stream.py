"""Any iterable of batches. An iterator is read once; other iterables can be replayed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from .. import _backend
from .._backend import Array
from .._blocks import Block, DenseBlock, Origin, open_block, open_weights
from .._sums import fold
from ._base import Reading, Source
from ._progress import Progress
from .frame import open_frame

T = TypeVar("T")

_END = object()
_MOST_JOINED_BYTES = 32 * 2**20
_MOST_JOINED_BATCHES = 1024


def is_batch(x: Any) -> bool:
    return _backend.is_array(x) or _backend.is_sparse(x) or _backend.is_frame(x)


def open_batch(
    batch: Any, number: int, leading_axes: str | None, names: tuple[str, ...] | None
) -> Block:
    subject = f"The stream's batch {number}"
    if isinstance(batch, list | tuple) and len(batch) == 1 and is_batch(batch[0]):
        batch = batch[0]  # as a DataLoader gives for a TensorDataset of one tensor
    if isinstance(batch, dict):
        raise TypeError(
            f"{subject} is a dict. Pass one entry of each batch: (b[key] for b in batches)."
        )
    if isinstance(batch, list | tuple) and batch and is_batch(batch[0]) and batch[0].shape[1:]:
        raise TypeError(
            f"{subject} is a {type(batch).__name__} of {len(batch)} items, such as an (x, y) pair. "
            "Pass the features alone: (x for x, y in batches)."
        )
    if _backend.is_frame(batch):
        block = open_frame(batch, names=names, subject=subject)
    elif is_batch(batch) or isinstance(batch, list | tuple):
        block = open_block(_backend.detach(batch), leading_axes=leading_axes, subject=subject)
    else:
        raise TypeError(f"{subject} is a {type(batch).__name__}; it must be an array of rows.")
    block.origin = replace(block.origin, labels=((0, f"batch {number}"),))
    return block


class StreamSource(Source):
    def __init__(self, batches: Iterable[Any], reading: Reading) -> None:
        if reading.leading_axes == "batch":
            raise ValueError(
                'leading_axes="batch" needs one stacked array, not an iterable. Stack the '
                'matrices, or pass leading_axes="pool" for one fit of all rows.'
            )
        self._batches = batches
        self._reading = reading
        self._progress = Progress(reading.progress)
        self._rows_seen: int | None = None
        self.is_replayable = not isinstance(batches, Iterator)
        self._weights = None
        opened = self._open_batches()
        first = next(opened, None)
        if first is None:
            raise ValueError(
                "The stream is empty: it gave no batches. A generator can be read only once."
            )
        if first.is_sparse:
            self.stored_share = first.stored_per_row / self.n_features if first.n_rows else 0.1
        if isinstance(batches, list | tuple):
            self.n_rows = _count_rows(batches)
        else:
            self.read_rate = 1e9
        if reading.weights is not None:
            self._weights = self._open_weights(reading.weights)
        self._started: Iterator[Block] | None = self._joined(_prepend(first, opened))

    def _open_weights(self, weights: Any) -> Array:
        if isinstance(weights, list | tuple) and weights and getattr(weights[0], "ndim", 0):
            weights = _backend.space_of(weights[0]).xp.concat(list(weights))
        weights = _backend.plain_array(weights)
        return open_weights(weights, self.space, (self.n_rows or math.prod(weights.shape),))

    def _open_batches(self) -> Iterator[Block]:
        with _backend.user_settings():
            iterator = iter(self._batches)
        for number in itertools.count():
            with _backend.user_settings():
                batch = next(iterator, _END)
            if batch is _END:
                return
            block = open_batch(batch, number, self._reading.leading_axes, self.feature_names)
            del batch  # and with it any autograd graph
            self._admit(block, number)
            yield block

    def _admit(self, block: Block, number: int) -> None:
        if not hasattr(self, "space"):
            self.space, self.n_features = block.space, block.shape[-1]
            self.feature_names = block.origin.feature_names
        if block.shape[-1] != self.n_features:
            raise ValueError(
                f"The stream's batch {number} has {block.shape[-1]} features, but batch 0 has "
                f"{self.n_features}. Give every batch the same columns."
            )
        if not self.space.holds(block.space):
            raise ValueError(
                f"The stream's batch {number} is in {block.space.place}, but batch 0 is in "
                f"{self.space.place}. Move every batch to one library and device."
            )
        if block.n_rows:
            self.space = block.space = self.space.promote(block.space)

    def _joined(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Joins small batches, as each block costs an update of the whole state."""
        row_bytes = self.n_features * self.space.itemsize
        least_bytes = min(self.space.machine.elementwise_bytes, 2 * _MOST_JOINED_BYTES)
        enough = max(
            least_bytes // row_bytes, min(2 * self.n_features, _MOST_JOINED_BYTES // row_bytes)
        )
        waiting: list[Block] = []
        rows = 0
        for block in blocks:
            is_small = not block.is_sparse and block.n_rows < enough
            if is_small and block.n_rows:
                waiting.append(_copy(block))  # the producer may reuse its buffer
                rows += block.n_rows
            if waiting and (not is_small or rows >= enough or len(waiting) == _MOST_JOINED_BATCHES):
                yield _join(waiting)
                waiting, rows = [], 0
            if not is_small and block.n_rows:
                yield block
        if waiting:
            yield _join(waiting)

    def _prepare(self, block: Block, first_row: int) -> Block:
        if self._weights is not None:
            if first_row + block.n_rows > self._weights.shape[0]:
                raise self._weights_error("more")
            block.weights = self._weights[first_row : first_row + block.n_rows, :]
        return block.without_missing() if self._reading.drop_missing else block

    def _weights_error(self, rows: object) -> ValueError:
        assert self._weights is not None
        return ValueError(
            f"weights has {self._weights.shape[0]} entries, but the stream has {rows} rows: "
            "give one weight for each row, in order."
        )

    def head(self) -> Block | None:
        assert self._started is not None
        first = next(self._started, None)
        if first is None:
            return None
        self._started = _prepend(first, self._started)
        return self._prepare(first, 0)

    def reduce(
        self, function: Callable[[Block], T | None], merge: Callable[[T, T], T], pairwise: bool
    ) -> T | None:
        blocks, self._started = self._started or self._joined(self._open_batches()), None

        def results() -> Iterator[T | None]:
            rows = 0
            with self._progress.bar(self.n_rows) as advance:
                for block in blocks:
                    yield function(self._prepare(block, rows))
                    rows += block.n_rows
                    advance(block.n_rows)
            self._end_pass(rows)

        return fold(results(), merge, pairwise)

    def _end_pass(self, rows: int) -> None:
        if self._weights is not None and rows != self._weights.shape[0]:
            raise self._weights_error(rows)
        if self._rows_seen not in (None, rows):
            raise ValueError(
                f"The stream gave {self._rows_seen} rows on its first pass and {rows} on a later "
                "one. If it cannot repeat itself, pass iter(batches) so that it is read once."
            )
        self.n_rows = self._rows_seen = rows


def _prepend(first: Block, rest: Iterator[Block]) -> Iterator[Block]:
    yield first
    del first  # `itertools.chain` would hold it to the end
    yield from rest


def _count_rows(batches: Iterable[Any]) -> int | None:
    shapes = [getattr(batch, "shape", ()) for batch in batches]
    return sum(shape[0] for shape in shapes) if all(len(shape) == 2 for shape in shapes) else None


def _copy(block: Block) -> Block:
    space = block.space
    values = space.xp.astype(block.slice(0, block.n_rows).dense(), space.dtype, copy=True)
    return DenseBlock(space, values, None, block.origin)


def _join(blocks: list[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    space = blocks[-1].space
    values = space.xp.concat([space.cast(block.dense(), space.dtype) for block in blocks])
    starts = itertools.accumulate((block.n_rows for block in blocks), initial=0)
    labels = tuple((start, b.origin.labels[0][1]) for start, b in zip(starts, blocks, strict=False))
    return DenseBlock(space, values, None, Origin(0, labels, (), blocks[0].origin.feature_names))
