"""Noticing that a stream gives other rows on a later pass.

A loader that shuffles and drops its last batch, augments at random, or shuffles away from its
weights does so. An iteration over such passes has no one answer to settle on.
"""

from __future__ import annotations

import numpy as np

from .._backend import Array, Space
from .._blocks import Block

_PROBES = 4
# Other rows that move the mean by this many deviations move the variances by about as much,
# which nears the accuracy promise.
_MOST_DRIFT = 3e-5


class ReplayCheck:
    """Compares the weighted mean along a few random directions, which no order of rows changes."""

    def __init__(self, space: Space, n_features: int) -> None:
        self._probes = space.normal(np.random.default_rng(0), (n_features, _PROBES), space.real)
        self._shift: Array | None = None
        self._sums: Array = 0  # of the weights, the projections and their squares
        self._first: Array | None = None

    def forget(self) -> None:
        """The next pass stands by itself, and later ones must agree with it."""
        self._first = None

    def add(self, block: Block) -> None:
        space, xp = block.space, block.space.xp
        self._space = space
        for tile in block.tiles(block.product_rows(space.machine.thin_product_bytes, _PROBES)):
            along = space.real_part(tile.shifted(None, None, space.dtype).times(self._probes))
            along = space.cast(along, space.wide_real)
            if self._shift is None:
                self._shift = xp.mean(along, axis=0)
            along = along - self._shift
            powers = xp.stack([xp.ones_like(along), along, along**2])
            self._sums = self._sums + xp.sum(tile.weighted(powers), axis=1)

    def end_pass(self) -> None:
        sums, self._sums = self._sums, 0
        if self._shift is None:
            return
        if self._first is None:
            self._first = sums
            return
        space, xp, first = self._space, self._space.xp, self._first
        mean = first[1, :] / first[0, :]
        deviation = xp.sqrt(xp.abs(first[2, :] / first[0, :] - mean**2))
        rounding = 32 * space.eps * xp.max(xp.abs(self._shift) + xp.abs(mean) + deviation)
        if xp.any(xp.abs(sums[1, :] / sums[0, :] - mean) > _MOST_DRIFT * deviation + rounding):
            raise ValueError(
                "The stream gave other rows on a later pass than on its first, as a loader does "
                "that augments at random, or shuffles with drop_last or with weights. Make it "
                "repeat itself, or pass iter(batches) so that it is read once."
            )
