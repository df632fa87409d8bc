"""One fit in progress: its source, its options and the passes spent."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from .._accuracy import default_tolerance
from .._options import Options, check_count
from .._sources import Source
from .._statistics import Form, Statistics
from ._data import Data
from ._goal import Goal
from ._passes import Passes


class Problem:
    def __init__(self, source: Source, options: Options) -> None:
        self.source = source
        self.options = options
        self.passes = Passes(source, options.max_passes)
        self.is_steep: bool | None = None  # once a few rows have been looked at
        self.least_count = 1  # for a fraction, from the same look
        self._data: Data | None = None
        if source.n_rows is not None and source.n_rows < 1:
            raise _too_few_rows(0, options.ddof)
        check_count(options.count, source.n_rows, source.n_features)

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.options.seed)

    @property
    def data(self) -> Data:
        """The data as analysed. This costs a pass, unless one has been made."""
        return self._data or self.read("diagonal")

    @property
    def has_read(self) -> bool:
        return self._data is not None

    def read(self, form: Form, wide: bool = False) -> Data:
        self.passes.spent += 1
        statistics = self.source.summarise(form, wide)
        self._data = Data(self.passes, check_rows(statistics, self.options.ddof), self.options)
        check_count(self.options.count, self._data.rows, self._data.dimension)
        return self._data

    def goal(self, data: Data) -> Goal:
        options, limit = self.options, min(data.rows, data.dimension)
        count = None if options.fraction is not None else options.count or limit
        tol = options.tol or default_tolerance(data.space)
        return Goal(data.space, count, options.fraction, limit, tol)


def check_rows(statistics: Statistics | None, ddof: float) -> Statistics:
    if statistics is None:
        raise _too_few_rows(0, ddof)
    weight = statistics.weight
    least = weight if isinstance(weight, int) else float(statistics.space.xp.min(weight))
    if least <= ddof:
        raise _too_few_rows(least, ddof, is_weight=not isinstance(weight, int))
    if least < statistics.space.smallest**0.3:
        raise ValueError(f"The weights sum to {least:g}, too little for this dtype. Scale them up.")
    return statistics


def _too_few_rows(rows: float, ddof: float, is_weight: bool = False) -> ValueError:
    if is_weight:
        return ValueError(
            f"Too few rows: their weights sum to {rows:g}, and a variance needs more than "
            f"ddof={ddof}. Weights count rows; pass ddof=0 if yours are shares."
        )
    if rows == 0:
        return ValueError("The data is empty: it has no rows, or none with any weight.")
    return ValueError(
        f"Too few rows: the data has {rows} sample(s), and a variance needs more than "
        f"ddof={ddof}. Give more rows, or lower ddof."
    )
