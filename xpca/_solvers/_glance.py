"""A look at a few rows before a route is chosen. It decides speed only, never an answer."""

from __future__ import annotations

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
    block, options, rows = problem.source.block, problem.options, _costs.glance_rows(problem)
    if not rows or not isinstance(block, DenseBlock):
        return False
    space, sample = block.space, block.every(block.n_rows // rows)
    shift = sample.typical_row(None) if options.center else None
    values = sample.shifted(shift, None, space.wide).dense()
    if options.scale:
        values = values / nonzero(space, column_norms(space, values))
    products = self_products(space, space.adjoint(values))
    if not space.xp.all(space.xp.isfinite(products)):
        return False  # the first pass says where
    spectrum = falling_eigh(space, products)[0]
    leftover = space.xp.sum(spectrum[:, options.count :])
    return bool(leftover < LEAST_LEFTOVER * space.eps * space.xp.sum(spectrum))
