"""Telling the kinds of input apart."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import _backend
from .._blocks import Block, open_block
from ._base import Reading, Source
from .array import ArraySource
from .frame import open_frame
from .stored import StoredSource
from .stream import StreamSource, is_batch

# A mapped file beyond this size may not stay in memory, so its passes count as reads of a file.
_MOST_CACHED_BYTES = 2**30


def open_source(x: Any, reading: Reading) -> Source:
    is_mapped = isinstance(x, np.memmap) and x.ndim == 2
    if is_mapped and (x.nbytes > _MOST_CACHED_BYTES or reading.progress):
        return StoredSource(x, reading)
    if _backend.is_array(x) or _backend.is_sparse(x):
        return _in_memory(
            open_block(_backend.detach(x), reading.weights, reading.leading_axes), reading
        )
    if _backend.is_dask(x):
        from .dask import DaskSource

        return DaskSource(x, reading)
    if _backend.is_frame(x):
        return _in_memory(open_frame(x, reading.weights), reading)
    if _backend.is_stored(x):
        return StoredSource(x, reading)
    if is_nested_list(x):
        return open_source(_backend.plain_array(x), reading)
    if isinstance(x, Iterable) and not isinstance(x, str | bytes | dict | set):
        return StreamSource(x, reading)
    raise TypeError(
        f"xpca cannot read a {type(x).__name__}. Pass an array, a sparse matrix, a DataFrame, "
        "or an iterable of such batches."
    )


def is_nested_list(x: Any) -> bool:
    """Whether `x` is a list of rows or of numbers, and not one of batches."""
    if not isinstance(x, list | tuple) or not x:
        return False
    first = x[0]
    if isinstance(first, list | tuple):
        return not (first and is_batch(first[0]) and len(first[0].shape) > 0)
    return not isinstance(first, dict) and not (is_batch(first) and len(first.shape) > 1)


def _in_memory(block: Block, reading: Reading) -> Source:
    if reading.drop_missing:
        with _backend.precise(block.space):
            block = block.without_missing()
    return ArraySource(block)
