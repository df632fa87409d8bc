"""A look at a few rows before a route is chosen. It decides speed only, never an answer."""

from __future__ import annotations

from .._backend import Array
from .._blocks import DenseBlock
from .._linalg import column_norms, falling_eigh, nonzero, self_products
from . import _costs
from ._problem import Problem
from ._squared import LEAST_LEFTOVER


def seems_steep(problem: Problem) -> bool:
    """Whether a few rows suggest that narrow products would only have to be repeated wide."""
    if problem.is_steep is None:
        problem.is_steep = _is_sample_steep(problem)
    return problem.is_steep


def _is_sample_steep(problem: Problem) -> bool:
    space, count = problem.source.space, problem.options.count
    values = None if count is None else _sample_spectrum(problem, [2 * count + 16])
    if values is None:
        return False
    return bool(space.xp.sum(values[:, count:]) < LEAST_LEFTOVER * space.eps * space.xp.sum(values))


def least_count(problem: Problem) -> int:
    """How many components a fraction takes of a few rows. Of all rows it seldom takes fewer."""
    xp, fraction, block = problem.source.space.xp, problem.options.fraction, problem.source.block
    if fraction is None or block is None or block.weights is not None:
        return 1
    values = _sample_spectrum(problem, [512, 256, 128, 64])
    if values is None:
        return 1
    return 1 + int(xp.count_nonzero(xp.cumulative_sum(values, axis=-1) < fraction * xp.sum(values)))


def _sample_spectrum(problem: Problem, sizes: list[int]) -> Array | None:
    """The eigenvalues of a sample, of the first of the sizes that is cheap enough."""
    block, options = problem.source.block, problem.options
    rows = next((rows for rows in sizes if _costs.is_glance_cheap(problem, rows)), None)
    if rows is None or not isinstance(block, DenseBlock):
        return None
    space, sample = block.space, block.every(block.n_rows // rows)
    shift = sample.typical_row(None) if options.center else None
    values = sample.shifted(shift, None, space.wide).dense()
    if options.scale:
        values = values / nonzero(space, column_norms(space, values))
    products = self_products(space, space.adjoint(values))
    if not space.xp.all(space.xp.isfinite(products)):
        return None  # the first pass says where
    return falling_eigh(space, products)[0]
