"""What a solver is asked for, what it returns, and when an iteration may stop."""

from __future__ import annotations

from dataclasses import dataclass

from .._accuracy import RELATIVE_ERROR, allowance, is_null
from .._backend import Array, Space
from .._linalg import nonzero, positive_part, row_sum

# Vectors carried beyond those wanted, so that the last wanted one has a gap behind it.
SPARE_VECTORS = 8
# Random vectors that ride along with a product, to learn about the eigenvalues left out.
PROBES = 4


@dataclass(frozen=True)
class Spectrum:
    """Eigenpairs of the scatter matrix of the data as analysed."""

    values: Array  # (..., 1, m), falling: the k wanted, then estimates of some others
    vectors: Array  # (..., d, k) at least
    count: int  # k
    converged: bool = True
    # The eigenvalues beyond `values`: their sum, and their mean weighted by size. (..., 1, 1)
    rest: tuple[Array, Array] | None = None
    residuals: Array | None = None  # (..., 1, k), relative


@dataclass(frozen=True)
class Goal:
    space: Space
    count: int | None  # None for a fraction
    fraction: float | None
    limit: int  # min(n, d)
    tol: float

    @property
    def relative_error(self) -> float:
        """That of an iterated eigenvalue. A loose `tol` loosens it too."""
        return RELATIVE_ERROR * max(1.0, self.tol / 1e-3) ** 2

    @property
    def share(self) -> float:
        """The fraction, with room for the rounding of the finished model's ratios."""
        assert self.fraction is not None
        return self.fraction + 64 * self.space.eps

    def count_for(self, values: Array, trace: Array) -> int | None:
        """How many components are wanted; None if `values` are too few to tell.

        For a fraction this errs on the large side, and the finished model is cut exactly.
        """
        known = values.shape[-1]
        if self.count is not None:
            return self.count if known >= self.count else None
        xp = self.space.xp
        is_short = xp.cumulative_sum(values, axis=-1) < trace * self.share
        # No component is needed beyond a null one, however near 1 the fraction.
        is_short = is_short & ~is_null(self.space, xp.sqrt(values), 0.0, xp.sqrt(values[..., :1]))
        count = min(int(xp.max(xp.count_nonzero(is_short, axis=-1))) + 1, self.limit)
        return count if count <= known else None

    def residual_limits(self, values: Array, count: int, width: int, dimension: int) -> Array:
        """The largest residual that each of the first `count` Ritz pairs may have.

        Besides `tol` on the vector, the value must be right. Its error is near r²/gap, where the
        gap is to what a block of `width` vectors cannot hold apart. With no gap, a small residual
        can hide an eigenvalue that the random start barely touched, by a factor √(d/width).
        """
        space, xp = self.space, self.space.xp
        wanted = values[..., :count]
        half = max(1, width // 2)
        ends = space.zeros((*values.shape[:-1], half), values.dtype)
        padded = xp.concat([ends + 2 * values[..., :1], values, ends], axis=-1)
        gaps = xp.minimum(
            padded[..., :count] - wanted, wanted - padded[..., 2 * half : 2 * half + count]
        )
        error = self.relative_error * wanted
        for_value = xp.maximum(
            xp.sqrt(positive_part(space, error * gaps / 2)), error * (width / dimension) ** 0.5
        )
        return xp.minimum(self.tol * wanted, for_value) + allowance(space, wanted, relative=0.0)

    def relative_residuals(self, residuals: Array, values: Array) -> Array:
        """r/λ, where a λ below the rounding floor counts as the floor."""
        space = self.space
        wanted = values[..., : residuals.shape[-1]]
        return residuals / nonzero(
            space, wanted + allowance(space, wanted, 0.0) / max(self.tol, 1e-3)
        )


def describe_rest(
    space: Space, values: Array, trace: Array, squares: Array | None, slots: int
) -> tuple[Array, Array]:
    """`Spectrum.rest`, from an estimate of the sum of the squared eigenvalues beyond `values`."""
    total = positive_part(space, trace - row_sum(space, values))
    even = total / max(1, slots - values.shape[-1])
    if squares is None:
        return total, even
    return total, space.xp.minimum(space.xp.maximum(squares / nonzero(space, total), even), total)
