"""Block Davidson iteration for tall data, started and preconditioned by a sample of its rows.

The sample only speeds things up. Values and residuals come from all rows, and a few random
vectors in each pass look for a large direction that the sample missed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from .._accuracy import allowance
from .._backend import Array
from .._blocks import DenseBlock
from .._linalg import (
    column_norms,
    falling_eigh,
    nonzero,
    orthonormalize,
    positive_part,
    project_out,
    row_sum,
)
from .._statistics import gather
from . import _costs
from ._data import Data
from ._goal import PROBES, Spectrum, describe_rest
from ._problem import Problem

# Steps of power iteration in which the probes turn to a direction that the sample missed.
_PROBE_STEPS = 3
_MOST_STEPS = 8
# The start holds every direction of the sample above this share of the last wanted eigenvalue.
_START_SHARE = 0.7


@dataclass(frozen=True)
class _Sample:
    """The sample's scatter matrix over its trace, split into a start and a tail."""

    rows: int
    start: Array  # (d, w)
    tail: Array  # (d, d − w)
    tail_values: Array  # (1, d − w)


def davidson(problem: Problem, seconds: float) -> Spectrum | None:
    """None if the sample promises no answer within `seconds`, or turns out to mislead."""
    sample = _study_sample(problem, seconds)
    if sample is None:
        return None
    data = problem.data
    space, xp, goal, rng = data.space, data.space.xp, problem.goal(data), problem.rng
    count, size, start, tail = goal.count, nonzero(space, data.trace), sample.start, sample.tail
    assert count is not None
    width = start.shape[-1]
    probes = orthonormalize(space, space.normal(rng, (tail.shape[-1], PROBES), space.wide), rng)
    basis = block = start
    images = start[:, :0]
    for steps in range(1, _MOST_STEPS + 1):
        is_probing = steps <= _PROBE_STEPS
        vectors = xp.concat([block, tail @ probes], axis=-1) if is_probing else block
        products = data.apply(vectors) / size
        images = xp.concat([images, products[:, : block.shape[-1]]], axis=-1)
        if is_probing:
            surprise = space.adjoint(tail) @ products[:, block.shape[-1] :]
            surprise = surprise - sample.tail_values.mT * probes
            distance = xp.max(column_norms(space, surprise))
            probes = orthonormalize(space, surprise, rng)

        projected = space.adjoint(basis) @ images
        values, rotation = falling_eigh(space, (projected + space.adjoint(projected)) / 2)
        values = positive_part(space, values)
        wanted, axes = values[:, :count], basis @ rotation[:, :count]
        outside = project_out(space, images @ rotation[:, :count], basis)
        residuals = column_norms(space, outside)
        # Outside the start, no eigenvalue of the data exceeds the sample's by more than `distance`.
        gap = wanted[0, -1] - sample.tail_values[0, 0]
        noise = 4 * space.eps * xp.sqrt((values[:, :1] + data.uncentred_squares / size) * wanted)
        noise = noise + 4 * space.wide_eps * values[:, :1]
        is_sound = (distance < 0.75 * gap) & (distance < 0.25 * wanted[0, -1])
        if not (is_sound & xp.all(noise <= allowance(space, wanted))):
            return None
        limits = goal.residual_limits(values, count, 2 * (width - count), data.dimension) + noise
        unsettled = int(xp.count_nonzero(residuals > limits))
        if unsettled == 0 and steps >= _PROBE_STEPS:
            return _spectrum(data, sample, values[:, :width], axes, residuals, problem)

        worst = xp.argsort(-residuals[0, :] / limits[0, :])[: max(1, unsettled)]
        gaps = xp.take(wanted, worst, axis=-1) - sample.tail_values.mT
        corrections = tail @ (space.adjoint(tail) @ xp.take(outside, worst, axis=-1) / gaps)
        block = orthonormalize(space, corrections, rng, against=basis)
        basis = xp.concat([basis, block], axis=-1)
    return None


def _study_sample(problem: Problem, seconds: float) -> _Sample | None:
    block, count = problem.source.block, problem.options.count
    assert isinstance(block, DenseBlock)
    assert count is not None
    statistics = gather(block.every(block.n_rows // _costs.sample_rows(problem)), "scatter")
    if statistics is None or statistics.rows < block.shape[-1]:
        return None
    data = Data(problem.passes, statistics, problem.options)
    space, xp, rows = data.space, data.space.xp, statistics.rows
    if not xp.all(data.trace > 0) or not xp.all(xp.asarray(data.dof > 0)):
        return None
    values, vectors = falling_eigh(space, data.scatter()[0] / data.trace)
    last = float(values[0, count - 1])
    width = int(xp.count_nonzero(values > _START_SHARE * last))
    width = 8 * math.ceil((max(width, count + 4) + PROBES) / 8) - PROBES
    if last <= 0 or width + _MOST_STEPS * count >= data.dimension:
        return None
    tail_values = positive_part(space, values[:, width:])

    # Sampling moves an axis by about √(trace / (λ·rows)), and each step shrinks that by the
    # sampling error of the tail over the gap to it.
    edge, mass = float(tail_values[0, 0]), float(xp.sum(tail_values))
    distance = 2 * math.sqrt(edge * mass / rows) + mass / rows
    if distance > min(0.7 * (last - edge), 0.25 * last):
        return None
    shrinkage = max(1e-6, 0.3 * distance / (last - edge))
    excess = math.sqrt(1 / (last * rows)) / problem.goal(data).tol
    steps = max(_PROBE_STEPS, 1 + math.ceil(math.log(excess) / -math.log(shrinkage)))
    if steps > _MOST_STEPS or _costs.davidson_pass_seconds(problem, width, steps) > seconds:
        return None
    return _Sample(rows, vectors[:, :width], vectors[:, width:], tail_values)


def _spectrum(
    data: Data, sample: _Sample, values: Array, axes: Array, residuals: Array, problem: Problem
) -> Spectrum:
    space, goal, size, tail = data.space, problem.goal(data), data.trace, sample.tail_values
    # A sample's eigenvalues are more spread than those of all rows.
    excess = row_sum(space, tail) ** 2 * (1 / sample.rows - 1 / data.rows)
    squares = row_sum(space, tail**2) - excess
    rest, typical = describe_rest(space, values, size / size, squares, goal.limit)
    relative = goal.relative_residuals(residuals, values)
    return Spectrum(
        values * size, axes, axes.shape[-1], True, (rest * size, typical * size), relative
    )
