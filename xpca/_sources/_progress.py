"""Progress bars."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._backend import require

_PATIENCE_SECONDS = 2.0


class Progress:
    """One bar for each pass. By default it shows only on long work, in a terminal or notebook."""

    def __init__(self, wanted: bool | None) -> None:
        self._is_forced = bool(wanted)
        self.is_on = importlib.util.find_spec("tqdm") is not None if wanted is None else wanted
        self._tqdm = require("tqdm.auto", "progress").tqdm if self.is_on else None
        self._passes = 0

    @contextmanager
    def bar(self, total: int | None, unit: str = "rows") -> Iterator[Callable[[int], object]]:
        """Yields the function that advances the bar."""
        self._passes += 1
        if self._tqdm is None:
            yield lambda done: None
            return
        with self._tqdm(
            total=total,
            desc=f"xpca pass {self._passes}",
            unit=f" {unit}",
            unit_scale=unit == "rows",
            leave=False,
            disable=False if self._is_forced else None,
            delay=0 if self._is_forced else _PATIENCE_SECONDS,
        ) as bar:
            yield bar.update
