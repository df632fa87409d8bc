"""The accuracy promise as numbers, and the one rule for what counts as zero."""

from __future__ import annotations

from dataclasses import dataclass

from ._backend import Array, Space

# The promise is 5e-5·σᵢ + 10·eps·σ₁ on a singular value, so about twice that on its square.
# Solvers aim at half of it, which leaves room for the errors of their error estimates.
RELATIVE_ERROR = 5e-5
ROUNDING_FLOOR = 10.0


class AccuracyWarning(UserWarning):
    """The answer may fall short of the accuracy promise. After a fit, see `report.converged`."""

    __module__ = "xpca"


@dataclass(frozen=True, eq=False)
class Report:
    """How an answer was found.

    Attributes:
        solver: The route that gave the answer, which `solver="auto"` chooses.
        passes: How often the data was read in full.
        converged: Whether the accuracy promise was kept.
        residuals: (k,) values of ‖Cv − λv‖ / λ where the data was iterated on, otherwise None.
    """

    solver: str
    passes: int
    converged: bool
    residuals: Array | None = None


def default_tolerance(space: Space) -> float:
    return 1e-3 if space.eps > 1e-10 else 1e-6


def allowance(space: Space, values: Array, relative: float = RELATIVE_ERROR) -> Array:
    """The error that each of the falling, non-negative eigenvalues (..., m) may have."""
    floor = space.xp.sqrt(values[..., :1]) * (0.4 * ROUNDING_FLOOR * space.eps)
    return relative * values + floor * (2 * space.xp.sqrt(values) + floor)


def is_null(space: Space, deviation: Array, offset: Array, largest: Array | float = 0.0) -> Array:
    """Whether a standard deviation is only rounding.

    That is so when it lies within the spacing of floats near `offset`, the size of the mean in
    its direction, or within the rounding floor of the `largest` deviation.
    """
    return deviation <= space.eps * (0.5 * offset + ROUNDING_FLOOR * largest)
