"""DataFrames."""

from __future__ import annotations

from typing import Any

from .._backend import Array
from .._blocks import Block


def open_frame(
    frame: Any, weights: Any = None, names: tuple[str, ...] | None = None, subject: str = "The data"
) -> Block:
    raise TypeError("DataFrames are not supported; pass frame.to_numpy().")


def frame_like(frame: Any, values: Array, columns: tuple[str, ...] | None) -> Any:
    raise TypeError("DataFrames are not supported; pass frame.to_numpy().")
