"""What the covariance and Gram solvers share: eigenpairs of a squared matrix, and their repair."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from .._accuracy import RELATIVE_ERROR, allowance, default_tolerance
from .._backend import Array, Space
from .._linalg import diagonal, falling_eigh, row_sum
from . import _costs
from ._goal import SPARE_VECTORS, Goal, Spectrum
from ._lanczos import lanczos
from ._problem import Problem
from ._refine import Measurable, refine

# The variance left over is found by subtraction only if it is this many roundings of the total.
LEAST_LEFTOVER = 2000
# How many roundings an entry may be off when its terms repeat, so that their errors add up.
_SHARED_ERRORS = 32


class Squarable(Measurable, Protocol):
    def scatter(self) -> tuple[Array, Array]: ...


class MatrixOperator:
    uncentred_squares = 0.0

    def __init__(self, space: Space, matrix: Array) -> None:
        self.space = space
        self.dimension = matrix.shape[-1]
        self.diagonal = diagonal(space, matrix)
        self.trace = row_sum(space, self.diagonal)
        self.product_eps = space.wide_eps
        self._matrix = matrix

    def apply(self, vectors: Array) -> Array:
        return self._matrix @ vectors


def solve_squared(
    problem: Problem, read: Callable[[bool], Squarable], wide: bool, reserved_passes: int = 0
) -> Spectrum:
    """`read(wide)` makes the pass that forms the matrix."""
    data = read(wide)
    space, goal = data.space, problem.goal(problem.data)
    matrix, rounding = data.scatter()
    spectrum = decompose(problem, data, goal, matrix)
    if _is_plainly_resolved(data, spectrum, rounding):
        return spectrum
    spectrum = replace(spectrum, converged=is_resolved(data, spectrum, rounding))
    passes_left = problem.passes.left - reserved_passes
    if passes_left < 1 or (
        spectrum.converged and has_clear_leftover(data, spectrum, rounding, goal)
    ):
        return spectrum
    if space.can_widen and not wide and not space.machine.is_accelerator:
        del matrix, data
        return solve_squared(problem, read, True, reserved_passes)
    basis = spectrum.vectors
    if basis.shape[-1] < data.dimension:
        basis = falling_eigh(space, matrix)[1]
    return refine(data, basis, goal, problem.rng, passes_left)


def decompose(problem: Problem, data: Measurable, goal: Goal, matrix: Array) -> Spectrum:
    """The eigenpairs of the matrix as it is, rounding and all."""
    spectrum = _iterate(problem, goal, matrix)
    if spectrum is not None:
        return replace(spectrum, values=data.trim(spectrum.values), residuals=None)
    values, vectors = falling_eigh(data.space, matrix)
    values = data.trim(values)
    return Spectrum(values, vectors, goal.count_for(values, data.trace) or goal.limit)


def _is_plainly_resolved(data: Measurable, spectrum: Spectrum, rounding: Array) -> bool:
    """A quick bound that settles most fits: even the first value left out is far above noise."""
    space, values = data.space, spectrum.values
    after = min(spectrum.count, values.shape[-1] - 1)
    noise = row_sum(space, rounding) + data.trace * space.wide_eps
    return bool(
        space.xp.all(
            values[..., after : after + 1] > noise * ((_SHARED_ERRORS + 1) / _relative_error(space))
        )
    )


def is_resolved(data: Measurable, spectrum: Spectrum, rounding: Array) -> bool:
    """Whether the rounding in the matrix leaves the wanted values within the promise."""
    space, xp, wanted = data.space, data.space.xp, spectrum.values[..., : spectrum.count]
    # Independent errors in the entries move an eigenvalue by ‖Ev‖; errors that share a sign, as
    # with repeated values, by vᴴEv.
    along = rounding @ space.abs2(spectrum.vectors[..., : spectrum.count])
    noise = _SHARED_ERRORS * along + xp.sqrt(along) * xp.sqrt(row_sum(space, rounding))
    noise = noise + 4 * space.wide_eps * wanted[..., :1]
    must_be_zero = data.trim(xp.ones_like(wanted)) == 0
    return bool(xp.all((noise <= allowance(space, wanted, _relative_error(space))) | must_be_zero))


def _relative_error(space: Space) -> float:
    return min(RELATIVE_ERROR, default_tolerance(space))


def _iterate(problem: Problem, goal: Goal, matrix: Array) -> Spectrum | None:
    """A few eigenpairs by iteration, where that is faster than finding all."""
    space = goal.space
    # A fraction may take only a few components. If not, the forecast soon ends the try.
    few = max(SPARE_VECTORS, problem.least_count)
    count = goal.count or (few if goal.fraction != 1 else None)
    plan = _costs.plan_matrix_iteration(space, matrix.shape, count)
    if plan is None:
        return None
    tight = replace(goal, tol=min(goal.tol, _costs.matrix_tolerance(space)))
    operator = MatrixOperator(space, matrix)
    outcome = lanczos(operator, tight, plan.width, problem.rng, math.inf, plan.budget, stride=3)
    return outcome.spectrum if outcome is not None and outcome.spectrum.converged else None


def has_clear_leftover(data: Measurable, spectrum: Spectrum, rounding: Array, goal: Goal) -> bool:
    """Whether the variance beyond the wanted components stands clear of rounding."""
    space, count = data.space, spectrum.count
    if count >= goal.limit:
        return True
    leftover = data.trace - row_sum(space, spectrum.values[..., :count])
    noise = row_sum(space, rounding) + space.wide_eps * data.trace
    is_clear = (leftover >= LEAST_LEFTOVER * noise) | (noise <= space.eps**2 * data.trace)
    ones = space.ones((*leftover.shape[:-1], count + 1), leftover.dtype)
    return bool(space.xp.all(is_clear | (data.trim(ones)[..., count:] == 0)))
