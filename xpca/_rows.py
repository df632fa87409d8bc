"""Applying a function of a model to whatever kind of rows the user holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _backend
from ._backend import Array, Space
from ._blocks import Block, DenseBlock, Origin, open_block
from ._sources._open import is_nested_list
from ._sources.frame import column_names, frame_like, open_frame
from ._sources.stored import stored_blocks


@dataclass(frozen=True)
class RowMap:
    """`function` takes a block (..., r, width) to an array (..., r, outputs). It must pickle."""

    function: Callable[[Block], Array]
    space: Space  # the model's
    leading: tuple[int, ...]  # the model's, if it is a stack
    width: int
    names: tuple[str, ...] | None  # by which the columns of a frame are matched
    outputs: int | None  # None: one number a row, with no last axis in the result
    output_names: tuple[str, ...] | None
    allows_nan: bool = False
    subject: str = "features"

    def __call__(self, x: Any) -> Any:
        if _backend.is_array(x) or _backend.is_sparse(x):
            return self.of_array(x)
        if _backend.is_dask(x):
            from ._sources.dask import map_chunks

            self._check_width(x.shape[-1] if x.ndim else 0, known_only=True)
            return map_chunks(x, self.of_array, self.width, self.outputs)
        if _backend.is_frame(x):
            return self._of_frame(x)
        if hasattr(x, "iloc"):  # a pandas Series: one row, with its columns as index
            return self._of_frame(x.to_frame().T).iloc[0]
        if _backend.is_stored(x):
            results = self.space.xp.concat([self.of_block(block) for block in stored_blocks(x)])
            return self._shaped(results, tuple(x.shape[:-1]))
        if is_nested_list(x):
            return self.of_array(_backend.transfer(_backend.plain_array(x), self.space))
        raise TypeError(
            f"Expected an array, a sparse matrix or a DataFrame, not a {type(x).__name__}. "
            "For a stream, call this on each batch."
        )

    def _of_frame(self, frame: Any) -> Any:
        if self.leading:
            raise TypeError(
                f"The model is a stack of {self.leading} fits, whose results do not fit in a "
                "frame. Pass an array."
            )
        names, takes_features = self.names, self.subject == "features"
        if not takes_features and set(names or ()).isdisjoint(column_names(frame)):
            names = None  # scores under labels of the user's own go by position
        block = open_frame(frame, names=names)
        output_names = self.output_names
        if output_names is None and takes_features and self.outputs == self.width:
            output_names = block.origin.feature_names
        if not self.space.holds(block.space):
            moved = _MovedRows(block, self.space)
            block = DenseBlock(moved.space, moved, None, block.origin)
        return frame_like(frame, self._shaped(self.of_block(block)), output_names)

    def of_array(self, x: Any, origin: Origin | None = None) -> Array:
        shape = tuple(x.shape)
        self._check_width(shape[-1] if shape else 0)
        if len(shape) == 1:
            x = x.reshape(1, -1) if _backend.is_sparse(x) else x[None, :]
        if not self.leading:
            block = open_block(x, leading_axes="pool", origin=origin or Origin())
            return self._shaped(self.of_block(block), shape[:-1])
        try:
            np.broadcast_shapes(shape[:-2], self.leading)
        except ValueError:
            raise ValueError(
                f"The model is a stack of {self.leading} fits, but the data has shape {shape}. "
                f"Give it the shape {(*self.leading, 'rows', self.width)}."
            ) from None
        if _backend.is_sparse(x):
            raise TypeError("A stack of fits needs dense data.")
        return self._shaped(self.of_block(open_block(x, leading_axes="batch")))

    def of_block(self, block: Block) -> Array:
        self._check_width(block.shape[-1])
        if not self.space.holds(block.space):
            raise ValueError(
                f"The data is in {block.space.place}, but the model is in {self.space.place}. "
                "Use model.to(x) for a model on the data's device, or move the data."
            )
        with _backend.precise(self.space):
            block.space = self._result_space(block)
            result, xp = self.function(block), self.space.xp
            # A bad cell spoils the sum of the result, so the data is searched only then.
            if not _backend.is_traced(result) and not xp.isfinite(xp.sum(result)):
                advice = 'Fill it in, or use a model fitted with missing="ppca".'
                block.check_finite(advice, self.allows_nan)
            return result

    def _result_space(self, block: Block) -> Space:
        """Integers take the model's dtype; floats keep theirs if it is wider."""
        is_integer = block.space.eps < 1e-10 and self.space.xp.isdtype(
            block.dtype, ("integral", "bool")
        )
        return self.space if is_integer else self.space.promote(block.space)

    def _check_width(self, width: float, known_only: bool = False) -> None:
        if width != self.width and not (known_only and np.isnan(width)):
            raise ValueError(
                f"The data has {width} columns, but the model has {self.width} {self.subject}. "
                "Rows must lie along the last axis, with the columns that the model expects."
            )

    def _shaped(self, result: Array, rows: tuple[int, ...] | None = None) -> Array:
        if rows is not None and len(rows) != 1:
            result = self.space.xp.reshape(result, (*rows, result.shape[-1]))
        return result[..., 0] if self.outputs is None else result


class _MovedRows:
    """The rows of a host block, which `[..., rows, columns]` sends to a device a tile at a time."""

    def __init__(self, block: Block, target: Space) -> None:
        assert isinstance(block, DenseBlock)
        self._values, self._target = block.values, target
        # Integers would wrap around on a device that has only narrower ones.
        self._host_dtype = block.space.dtype
        self.shape = block.shape
        self.space = _backend.space_of(self[..., :0, :])
        self.dtype = self.space.dtype

    def __getitem__(self, key: tuple[Any, slice, slice]) -> Array:
        return _backend.transfer(np.asarray(self._values[key], self._host_dtype), self._target)
