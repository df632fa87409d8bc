"""Data of which only the statistics remain."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .._blocks import Block
from .._statistics import Form, Statistics
from ._base import Source

T = TypeVar("T")


class SummarisedSource(Source):
    """`n_rows` stays unknown: few rows would invite the solvers for wide data, which need rows."""

    is_replayable = False

    def __init__(self, statistics: Statistics, feature_names: tuple[str, ...] | None) -> None:
        self._statistics = statistics
        self.space = statistics.space
        self.n_features = statistics.mean.shape[-1]
        self.feature_names = feature_names

    def reduce(
        self, function: Callable[[Block], T | None], merge: Callable[[T, T], T], pairwise: bool
    ) -> T | None:
        raise NotImplementedError("Statistics have no rows to read.")

    def summarise(self, form: Form, wide: bool) -> Statistics:
        if form != self._statistics.form:
            raise ValueError('Moments hold a covariance only; use solver="auto" or "covariance".')
        return self._statistics
