"""The randomized solver: block Krylov iteration on the data, stopped on its residual."""

from __future__ import annotations

import math
from dataclasses import replace

from .._linalg import nonzero, row_sum
from . import _costs
from ._data import Data
from ._davidson import davidson
from ._goal import Goal, Spectrum, describe_rest
from ._lanczos import lanczos
from ._problem import Problem
from ._refine import refine
from ._squared import LEAST_LEFTOVER


def solve(problem: Problem) -> Spectrum:
    spectrum = attempt(problem, math.inf)
    assert spectrum is not None
    return spectrum


def attempt(problem: Problem, seconds: float) -> Spectrum | None:
    """Gives None once the iteration seems set to take longer than `seconds`."""
    fastest = min(seconds, _costs.iteration_seconds(problem))
    if _costs.davidson_seconds(problem) < fastest:
        spectrum = davidson(problem, fastest)
        if spectrum is not None:
            return _with_measured_leftover(problem, spectrum, problem.goal(problem.data))
    if _costs.iteration_seconds(problem) > seconds:
        return None
    data, passes = problem.data, problem.passes
    goal = problem.goal(data)
    if passes.left < 1:
        return _largest_columns(data, goal)
    width = _costs.block_width(problem)
    budget = seconds / _costs.pass_seconds(problem, width)
    outcome = lanczos(data, goal, width, problem.rng, passes.left, budget)
    if outcome is None:
        return None
    spectrum = outcome.spectrum
    if not outcome.is_resolved:
        if passes.left < 1:
            return replace(spectrum, converged=False)
        most_steps = seconds / _costs.pass_seconds(problem, 3 * spectrum.vectors.shape[-1])
        spectrum = refine(data, spectrum.vectors, goal, problem.rng, min(passes.left, most_steps))
        if not spectrum.converged and passes.left >= 1 and seconds < math.inf:
            return None
    return _with_measured_leftover(problem, spectrum, goal)


def _with_measured_leftover(problem: Problem, spectrum: Spectrum, goal: Goal) -> Spectrum:
    """Spends a pass on the unexplained variance if it is too small to find by subtraction."""
    data, count = problem.data, spectrum.count
    space, xp = data.space, data.space.xp
    wanted = spectrum.values[..., :count]
    is_clear = data.trace - row_sum(space, wanted) >= LEAST_LEFTOVER * space.eps * data.trace
    is_full_rank = count >= min(data.rows - data.is_centred, data.dimension)
    if is_full_rank:
        return replace(spectrum, values=data.trim(wanted), rest=None)
    if spectrum.rest is None or xp.all(is_clear):
        return spectrum
    if problem.passes.left < 1:
        return replace(spectrum, converged=False)
    leftover = data.leftover(spectrum.vectors[..., :count])
    # The next Ritz values still say how uneven the rest is, where they are more than noise.
    shares = spectrum.values[..., count:] / nonzero(space, leftover)
    squares = row_sum(space, shares**2 * space.cast(row_sum(space, shares) <= 1.01, shares.dtype))
    _, typical = describe_rest(
        space, wanted[..., :0], xp.ones_like(leftover), squares, goal.limit - count
    )
    return replace(spectrum, values=wanted, rest=(leftover, typical * leftover))


def _largest_columns(data: Data, goal: Goal) -> Spectrum:
    """All that a single pass tells: which columns vary most."""
    space, xp = data.space, data.space.xp
    order = xp.argsort(-data.diagonal, axis=-1)
    values = xp.take_along_axis(data.diagonal, order, axis=-1)
    count = goal.count_for(values, data.trace) or goal.limit
    vectors = space.cast(space.arange(data.dimension)[:, None] == order[..., :count], space.dtype)
    return Spectrum(values, vectors, count, converged=False)
