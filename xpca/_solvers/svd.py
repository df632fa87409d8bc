"""The SVD solver: one pass of blocked QR, then the SVD of the triangle. Nothing is squared."""

from __future__ import annotations

from .. import _backend
from ._goal import Spectrum
from ._problem import Problem


def solve(problem: Problem) -> Spectrum:
    data = problem.read("factor")
    space, goal = data.space, problem.goal(data)
    _, singular_values, axes = _backend.svd(space, data.factor())
    values = data.trim(singular_values[..., None, :] ** 2)
    return Spectrum(values, space.adjoint(axes), goal.count_for(values, data.trace) or goal.limit)
