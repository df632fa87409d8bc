"""The numbers that a fitted model keeps, and what follows from them by arithmetic alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ._accuracy import Report, is_null
from ._backend import Array, Space, space_of
from ._linalg import nonzero, row_sum

ARRAY_FIELDS = (
    "components",
    "deviations",
    "mean",
    "scale",
    "feature_deviations",
    "total_deviation",
    "discarded",
    "multiplicities",
    "dof",
)


@dataclass(frozen=True, eq=False)
class Parameters:
    """Spreads are kept as standard deviations, which do not overflow where the data does not.

    They are in the units of the analysis, that is, after division by `scale`.
    """

    components: Array  # (..., k, d)
    deviations: Array  # (..., k)
    mean: Array  # (..., d)
    scale: Array  # (..., d)
    feature_deviations: Array  # (..., d)
    total_deviation: Array  # (..., 1)
    # The components left out: each deviation stands for `multiplicities` of them, not always a
    # whole number. After a truncated solver only their first two moments are dependable.
    discarded: Array  # (..., m)
    multiplicities: Array  # (..., m)
    dof: Array | None  # (..., 1): the divisor of the variances, n − ddof
    n_samples: int | float | None
    n_slots: int  # min(n, d): how many components there are, kept or not
    is_centred: bool
    is_scaled: bool
    feature_names: tuple[str, ...] | None
    report: Report
    accepts_missing: bool = False  # fitted by probabilistic PCA

    @property
    def space(self) -> Space:
        return space_of(self.components)

    @property
    def n_components(self) -> int:
        return self.components.shape[-2]

    @property
    def n_features(self) -> int:
        return self.components.shape[-1]

    @property
    def leading(self) -> tuple[int, ...]:
        """The shape of a stack of fits."""
        return tuple(self.components.shape[:-2])

    def map_arrays(self, function: Callable[[Array], Array]) -> Parameters:
        arrays = {name: getattr(self, name) for name in ARRAY_FIELDS}
        mapped = {name: function(array) for name, array in arrays.items() if array is not None}
        return replace(self, report=self._report_with(function), **mapped)

    def _report_with(self, function: Callable[[Array], Array]) -> Report:
        residuals = self.report.residuals
        return (
            self.report
            if residuals is None
            else replace(self.report, residuals=function(residuals))
        )

    def shares(self, deviations: Array) -> Array:
        """Variances as shares of the total."""
        return (deviations / nonzero(self.space, self.total_deviation)) ** 2

    def ratios(self) -> Array:
        space, ratios = self.space, self.shares(self.deviations)
        # In whatever order they are added up, rounding must not take them above 1.
        total = row_sum(space, space.cast(ratios, space.wide_real))
        is_over = (total > 1 - 3 * space.eps) & (total > ratios[..., :1])
        return ratios * (1 - 4 * space.eps * space.cast(is_over, ratios.dtype))

    def discarded_share(self) -> Array:
        """(..., 1)"""
        return row_sum(self.space, self.shares(self.discarded) * self.multiplicities)

    def noise_variance(self) -> Array:
        """(..., 1): the mean of the discarded variances."""
        slots = max(1, self.n_slots - self.n_components)
        return row_sum(self.space, self.discarded**2 * (self.multiplicities / slots))

    def is_live(self) -> Array:
        """(..., k): whether a component is more than rounding."""
        space, xp = self.space, self.space.xp
        largest = nonzero(space, self.deviations[..., :1])
        varies = space.cast(self.feature_deviations > 0, space.real)
        offsets = xp.abs(self.mean) * varies / self.scale / largest
        along = xp.sqrt(xp.sum(space.abs2(self.components) * offsets[..., None, :] ** 2, axis=-1))
        return ~is_null(space, self.deviations / largest, along, 1.0)

    def whitening(self) -> Array:
        """(..., k) factors that give scores unit variance, and null directions zero."""
        space = self.space
        return space.cast(self.is_live(), space.real) / nonzero(space, self.deviations)

    def count_for(self, fraction: float) -> tuple[int, bool]:
        """The fewest components that reach the fraction in every fit, and whether they do."""
        space, xp = self.space, self.space.xp
        shares = self.shares(self.deviations) * space.cast(self.is_live(), space.real)
        # Summed from the small end, what is left out is exact however small it is.
        steps = xp.concat([self.discarded_share(), xp.flip(shares[..., 1:], axis=-1)], axis=-1)
        left_out = xp.cumulative_sum(space.cast(steps, space.wide_real), axis=-1)
        floor = self.shares(self.deviations[..., :1] * space.eps) * 100 * self.n_slots
        is_short = left_out > (1 - fraction) * (1 + 8 * space.eps) + floor * space.cast(
            left_out == left_out[..., :1], space.real
        )
        live = xp.count_nonzero(shares, axis=-1)
        short = xp.count_nonzero(is_short, axis=-1)
        count = int(xp.max(xp.minimum(short + 1, live)))
        is_reached = bool(xp.all((short < self.n_components) | (live < self.n_components)))
        return max(1, count), is_reached

    def truncate(self, count: int) -> Parameters:
        if count == self.n_components:
            return self
        xp, dropped = self.space.xp, self.deviations[..., count:]
        return replace(
            self,
            components=self.components[..., :count, :],
            deviations=self.deviations[..., :count],
            discarded=xp.concat([dropped, self.discarded], axis=-1),
            multiplicities=xp.concat([xp.ones_like(dropped), self.multiplicities], axis=-1),
            report=self._report_with(lambda residuals: residuals[..., :count]),
        )


def component_names(count: int, prefix: str = "PC") -> tuple[str, ...]:
    return tuple(f"{prefix}{number}" for number in range(1, count + 1))
