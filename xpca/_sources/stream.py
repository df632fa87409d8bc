"""Any iterable of batches. An iterator is read once; other iterables can be replayed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from .. import _backend
from .._backend import Array
from .._blocks import Block, open_weights
from .._statistics import Form, Statistics
from .._sums import fold
from ._base import NoRowsError, Reading, Source
from ._batches import is_batch, join_small, open_batch
from ._progress import Progress
from ._replay import ReplayCheck

__all__ = ["StreamSource", "is_batch"]

T = TypeVar("T")

_END = object()


class StreamSource(Source):
    def __init__(self, batches: Iterable[Any], reading: Reading) -> None:
        if reading.leading_axes == "batch":
            raise ValueError(
                'leading_axes="batch" needs one stacked array, not an iterable. Stack the '
                'matrices, or pass leading_axes="pool" for one fit of all rows.'
            )
        if isinstance(reading.weights, Iterator):
            raise TypeError(
                "weights cannot be an iterator. Pass an array with one weight for each row, or "
                "give each batch and its weights to Moments.update."
            )
        self._batches = batches
        self._reading = reading
        self._progress = Progress(reading.progress)
        self._rows_seen: int | None = None
        self._has_rows = False
        # A progress bar around a generator can be iterated again, but gives nothing.
        self.is_replayable = not any(
            isinstance(x, Iterator) for x in (batches, getattr(batches, "iterable", None))
        )
        self._started: Iterator[Block] | None = self._start()
        is_held = isinstance(batches, list | tuple)
        if is_held:
            self.n_rows = _count_rows(batches)
        if not is_held or any(map(_backend.is_stored, batches)):
            self.read_rate = 1e9
        self._weights = None if reading.weights is None else self._open_weights(reading.weights)
        self._replay = None
        if self.is_replayable and not is_held:
            with _backend.precise(self.space):
                self._replay = ReplayCheck(self.space, self.n_features)

    def _start(self) -> Iterator[Block]:
        """Reads as far as the first rows, which tell the width, the dtype and the device."""
        opened = self._open_batches()
        first = next((block for block in opened if block.n_rows), None)
        if not hasattr(self, "space"):
            raise NoRowsError(
                "The stream is empty: it gave no batches. A generator can be read only once."
            )
        if first is None:
            return iter(())
        if first.is_sparse:
            self.stored_share = first.stored_per_row / self.n_features
        return join_small(_prepend(first, opened))

    def _open_weights(self, weights: Any) -> Array:
        """One array for all rows, or a list with one array for each batch."""
        if isinstance(weights, list | tuple) and weights and getattr(weights[0], "shape", ()):
            parts = [_backend.plain_array(part) for part in weights]
            xp = _backend.space_of(parts[0]).xp
            weights = xp.concat([xp.reshape(part, (-1,)) for part in parts])
        weights = _backend.plain_array(weights)
        if self._reading.leading_axes == "pool":
            weights = _backend.space_of(weights).xp.reshape(weights, (-1,))
        return open_weights(weights, self.space, (self.n_rows or math.prod(weights.shape),))

    def _open_batches(self) -> Iterator[Block]:
        with _backend.user_settings():
            iterator = iter(self._batches)
        for number in itertools.count():
            with _backend.user_settings():
                batch = next(iterator, _END)
            if batch is _END:
                return
            blocks = open_batch(batch, number, self._reading.leading_axes, self.feature_names)
            del batch  # and with it any autograd graph
            for block in blocks:
                self._admit(block, number)
                yield block

    def _admit(self, block: Block, number: int) -> None:
        if not hasattr(self, "space"):
            self.n_features, self.feature_names = block.shape[-1], block.origin.feature_names
        if not self._has_rows:  # the dtype and device of a batch with no rows mean nothing
            self.space, self._first, self._has_rows = block.space, number, block.n_rows > 0
        if block.shape[-1] != self.n_features:
            raise ValueError(
                f"The stream's batch {number} has {block.shape[-1]} features, but earlier ones "
                f"have {self.n_features}. Give every batch the same columns."
            )
        if block.n_rows == 0:
            return
        if not self.space.holds(block.space):
            raise ValueError(
                f"The stream's batch {number} is in {block.space.place}, but batch {self._first} "
                f"is in {self.space.place}. Move every batch to one library and device."
            )
        self.space = block.space = self.space.promote(block.space)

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

    def _next_pass(self) -> Iterator[Block]:
        blocks, self._started = self._started or join_small(self._open_batches()), None
        return blocks

    def head(self) -> Block | None:
        blocks = self._next_pass()
        first = next(blocks, None)
        self._started = blocks if first is None else _prepend(first, blocks)
        return None if first is None else self._prepare(first, 0)

    def summarise(self, form: Form, wide: bool) -> Statistics | None:
        if self._replay is not None:
            self._replay.forget()
        return super().summarise(form, wide)

    def reduce(
        self, function: Callable[[Block], T | None], merge: Callable[[T, T], T], pairwise: bool
    ) -> T | None:
        def results() -> Iterator[T | None]:
            rows = 0
            with self._progress.bar(self.n_rows) as advance:
                for block in self._next_pass():
                    block = self._prepare(block, rows)
                    yield function(block)
                    if self._replay is not None:
                        self._replay.add(block)
                    rows += block.n_rows
                    advance(block.n_rows)
            self._end_pass(rows)

        return fold(results(), merge, pairwise)

    def _end_pass(self, rows: int) -> None:
        if self._rows_seen not in (None, rows):
            raise ValueError(
                f"The stream gave {self._rows_seen} rows on its first pass and {rows} on a later "
                "one. If it cannot repeat itself, pass iter(batches) so that it is read once."
            )
        if self._weights is not None and rows != self._weights.shape[0]:
            raise self._weights_error(rows)
        if self._replay is not None:
            self._replay.end_pass()
        self.n_rows = self._rows_seen = rows


def _prepend(first: Block, rest: Iterator[Block]) -> Iterator[Block]:
    yield first
    del first  # `itertools.chain` would hold it to the end
    yield from rest


def _count_rows(batches: Iterable[Any]) -> int | None:
    shapes = [getattr(batch, "shape", ()) for batch in batches]
    if any(len(shape) < 2 for shape in shapes):
        return None
    return sum(math.prod(shape[:-1]) for shape in shapes)
