"""The covariance solver: one pass for the d×d scatter matrix, then its eigenpairs."""

from __future__ import annotations

from .._statistics import gather
from . import _costs
from ._data import Data
from ._glance import seems_steep
from ._goal import Spectrum
from ._problem import Problem
from ._squared import decompose, has_clear_leftover, is_resolved, solve_squared


def solve(problem: Problem) -> Spectrum:
    wide = _costs.prefers_wide(problem, problem.source.n_features)
    if not wide and problem.passes.left < 2 and problem.source.space.can_widen:
        # With no second chance, narrow products are used only where they plainly suffice.
        wide = not is_head_resolved(problem)
    wide = wide or seems_steep(problem)
    return solve_squared(problem, lambda wide: problem.read("scatter", wide), wide)


def is_head_resolved(problem: Problem) -> bool:
    """Whether the first rows of a stream, in their own precision, resolve what is asked for."""
    options, head = problem.options, problem.source.head()
    statistics = None if head is None else gather(head, "scatter")
    if statistics is None or statistics.rows <= (options.count or problem.source.n_features):
        return False
    data = Data(problem.passes, statistics, options)
    matrix, rounding = data.scatter()
    goal, rounding = problem.goal(data), 4 * rounding  # a margin, as later rows may differ
    spectrum = decompose(problem, data, goal, matrix)
    return is_resolved(data, spectrum, rounding) and has_clear_leftover(
        data, spectrum, rounding, goal
    )
