"""The cost model: rough seconds and bytes for each route, from the shape and the device."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .._accuracy import default_tolerance
from .._backend import Space, quick_width, upper_flops
from .._sources import Source
from ._forecast import typical_steps
from ._goal import PROBES, SPARE_VECTORS
from ._problem import Problem

# Stands in for a number of rows that is not known yet.
_MANY_ROWS = 10**6
# On the way to a fraction each step is inspected, and the basis outgrows the guess.
_FRACTION_SLOWDOWN = 1.5


def _rows(source: Source) -> int:
    return _MANY_ROWS if source.n_rows is None else source.n_rows


def _cells(source: Source) -> float:
    return math.prod(source.leading) * _rows(source) * source.n_features


def _flops(space: Space) -> float:
    return space.machine.flops * 4 / space.itemsize / (2 if space.is_complex else 1)


def _sweep_seconds(source: Source) -> float:
    """One elementwise operation on all the data."""
    return _cells(source) * source.space.itemsize / source.space.machine.bandwidth


def _read_seconds(source: Source) -> float:
    return _cells(source) * (source.stored_share or 1) * source.space.itemsize / source.read_rate


def expected_count(problem: Problem) -> int:
    """For a fraction, a guess on the low side; iteration corrects it as it goes."""
    source, options = problem.source, problem.options
    limit = min(_rows(source), source.n_features)
    if options.fraction is None:
        return options.count or limit
    return min(limit, max(problem.least_count, int(limit * options.fraction**8 / 16)))


def _typical_steps(problem: Problem, width: int) -> float:
    tol = problem.options.tol or default_tolerance(problem.source.space)
    return typical_steps(expected_count(problem), width, tol)


def block_width(problem: Problem) -> int:
    """Narrow blocks need the least arithmetic, wide ones the fewest passes."""
    source, count = problem.source, expected_count(problem)
    widths = sorted(
        {8, 16, 32, 48, 64, 96, 128, *(16 * -(-count // (16 * part)) for part in (1, 2, 4, 8))}
    )
    width = min(widths, key=lambda w: _typical_steps(problem, w) * pass_seconds(problem, w))
    if problem.passes.left < _typical_steps(problem, width):
        width = max(width, count + SPARE_VECTORS)
    return min(width, source.n_features)


def pass_seconds(problem: Problem, width: int) -> float:
    """One step of iteration on the data."""
    source = problem.source
    space, machine = source.space, source.space.machine
    if source.stored_share is None:
        products = 4 * _cells(source) * (quick_width(space, width) + 16) / _flops(space)
    else:
        products = 4 * _cells(source) * source.stored_share * (width + 32) / machine.sparse_flops
    basis = expected_count(problem) + 4 * width
    small = math.prod(source.leading) * _step_seconds(space, source.n_features, width, basis)
    seconds = products + _read_seconds(source) + small + machine.step_seconds
    return seconds if problem.options.fraction is None else _FRACTION_SLOWDOWN * seconds


def _step_seconds(space: Space, dimension: int, width: int, basis: int) -> float:
    """Orthogonalising a block against a basis, and the eigenpairs of the projected matrix."""
    machine = space.machine
    return 40 * dimension * basis * (width + 8) / machine.flops + machine.eigh_seconds(
        min(basis, dimension)
    )


def iteration_seconds(problem: Problem) -> float:
    source, width = problem.source, block_width(problem)
    steps = _typical_steps(problem, width)
    return first_pass_seconds(source) + steps * pass_seconds(problem, width)


def sample_rows(problem: Problem) -> int:
    """As many as cost half a pass of iteration to square, from 8 to 64 times the width."""
    source, order = problem.source, problem.source.n_features
    affordable = _rows(source) * 2 * (expected_count(problem) + 24) // order
    return min(max(affordable, 8 * order), 64 * order, _rows(source) // 4)


def davidson_pass_seconds(problem: Problem, width: int, steps: int) -> float:
    count = expected_count(problem)
    seconds = pass_seconds(problem, width + PROBES) + pass_seconds(problem, count + PROBES)
    later = (steps - 2) * pass_seconds(problem, count * 2 // 3 + PROBES)
    return first_pass_seconds(problem.source) + seconds + later


def davidson_seconds(problem: Problem) -> float:
    """Infinite where a sample cannot be drawn, or would not pay."""
    source, count, order = problem.source, problem.options.count, problem.source.n_features
    is_dense = source.block is not None and source.stored_share is None and not source.leading
    is_capped = problem.options.max_passes is not None
    if (
        not is_dense
        or count is None
        or is_capped
        or not 12 * count + 32 < order < _rows(source) / 32
    ):
        return math.inf
    square = _square_seconds(source, order) * sample_rows(problem) / _rows(source)
    study = square + source.space.machine.eigh_seconds(order)
    return study + davidson_pass_seconds(problem, count + count // 2, 3)


def first_pass_seconds(source: Source) -> float:
    return 2 * _sweep_seconds(source) * 8 ** (source.stored_share is not None) * (
        source.stored_share or 1
    ) + _read_seconds(source)


@dataclass(frozen=True)
class MatrixIteration:
    width: int
    budget: float  # in steps
    seconds: float


def matrix_tolerance(space: Space) -> float:
    """Products with a formed matrix are cheap, so its axes are made nearly exact."""
    return 1e-5 if space.eps > 1e-10 else 1e-10


def plan_matrix_iteration(
    space: Space, shape: tuple[int, ...], count: int | None
) -> MatrixIteration | None:
    """How to find `count` eigenpairs of a matrix by iteration; None if `eigh` is faster."""
    machine, order = space.machine, shape[-1]
    if count is None or len(shape) > 2 or order < 8 * count + 128:
        return None
    width = 32 if machine.is_accelerator else 8 if count <= 32 else 16 if count <= 128 else 32
    steps = typical_steps(count, width, matrix_tolerance(space))
    product = 4 * order**2 * (width + 16) / machine.flops
    step = (
        product
        + _step_seconds(space, order, width, int(steps * width * 0.6))
        + machine.step_seconds
    )
    budget = machine.eigh_seconds(order) / step
    return MatrixIteration(width, budget, steps * step) if budget > 1.5 * steps else None


def _decomposition_seconds(problem: Problem, order: int) -> float:
    source = problem.source
    plan = plan_matrix_iteration(
        source.space, (*source.leading, order, order), problem.options.count
    )
    if plan is not None:
        return plan.seconds
    return math.prod(source.leading) * source.space.machine.eigh_seconds(order)


def _square_seconds(source: Source, order: int) -> float:
    """Forming the covariance or the Gram matrix."""
    return _cells(source) * (upper_flops(source.space, order) + 32) / _flops(source.space)


def prefers_wide(problem: Problem, order: int) -> bool:
    """Whether wide products cost so little that a try with narrow ones is not worth a repeat."""
    source = problem.source
    if not source.space.can_widen or source.space.machine.is_accelerator:
        return False
    extra = _square_seconds(source, order) + _sweep_seconds(source)
    return extra < 1e-3 or extra < 0.2 * _decomposition_seconds(problem, order)


def is_glance_cheap(problem: Problem, rows: int) -> bool:
    """Whether the spectrum of so many rows costs little beside a direct route."""
    source, space, order = problem.source, problem.source.space, problem.source.n_features
    if source.leading or not space.can_widen or space.machine.is_accelerator:
        return False
    seconds = 4 * rows**2 * order / _flops(space) + space.machine.eigh_seconds(rows)
    square = _square_seconds(source, min(order, _rows(source)))
    return rows <= _rows(source) and seconds + space.machine.step_seconds < 0.05 * square


def covariance_seconds(problem: Problem) -> float:
    source, order = problem.source, problem.source.n_features
    square, share = _square_seconds(source, order), source.stored_share
    if share is None:
        square += first_pass_seconds(source)
    else:  # in float64, and either made dense or multiplied entry by entry
        by_entry = 200 * _cells(source) * order * share**2 / source.space.machine.sparse_flops
        square = (
            by_entry if share < 0.02 else 2 * square + 4 * _sweep_seconds(source)
        ) + first_pass_seconds(source)
    return square + _decomposition_seconds(problem, order)


def gram_seconds(problem: Problem) -> float:
    source, order, count = problem.source, _rows(problem.source), expected_count(problem)
    axes = (2 * _cells(source) * (count + 16) + 6 * source.n_features * count**2) / _flops(
        source.space
    )
    passes = first_pass_seconds(source) + 2 * (_sweep_seconds(source) + _read_seconds(source))
    extra_steps = source.space.machine.step_seconds
    return (
        _square_seconds(source, order)
        + _decomposition_seconds(problem, order)
        + axes
        + passes
        + extra_steps
    )


def gram_tile_columns(source: Source) -> int:
    space, rows = source.space, _rows(source)
    columns = space.machine.square_product_bytes // (
        math.prod(source.leading) * rows * space.itemsize
    )
    return max(columns, min(4 * rows, 4096))


def matrix_bytes(source: Source, order: int) -> int:
    """A square matrix, with the copies and workspace that its eigenvectors take."""
    return 5 * math.prod(source.leading) * order**2 * (16 if source.space.is_complex else 8)
