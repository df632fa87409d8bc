"""The careful route, for components so small that a squared matrix loses them in rounding.

The data is multiplied by the present estimate of the axes. The columns of that product differ in
size as the singular values do, so their inner products keep the small ones. On a full basis this
takes a pass or two; on part of one it is the locally optimal block iteration (Knyazev, 2001).
"""

from __future__ import annotations

from typing import Protocol

import numpy as np

from .._accuracy import allowance
from .._backend import Array, Space
from .._linalg import column_norms, diagonal, graded_eigh, nonzero, orthonormalize, project_out
from ._goal import SPARE_VECTORS, Goal, Spectrum, describe_rest

_MOST_STEPS = 1000


class Measurable(Protocol):
    space: Space
    dimension: int
    trace: Array

    def measure(self, basis: Array, wants_images: bool) -> tuple[Array, Array | None]: ...

    def trim(self, values: Array) -> Array: ...


def refine(
    data: Measurable, basis: Array, goal: Goal, rng: np.random.Generator, most_steps: float
) -> Spectrum:
    space, xp, dimension = data.space, data.space.xp, data.dimension
    size = nonzero(space, data.trace)
    trace = data.trace / size
    kept = basis.shape[-1]
    for steps in range(1, _MOST_STEPS + 1):
        known = basis.shape[-1]
        products, images = data.measure(basis, wants_images=known < dimension)
        products = products / size
        values, rotation = graded_eigh(space, products)
        values = data.trim(values)
        wanted = goal.count_for(values, trace)
        count = wanted or min(known, goal.limit)
        energies = diagonal(space, products) @ space.abs2(rotation[..., :count])
        noise = energies * (space.eps * (16 + known**0.5))
        is_exact = (noise <= allowance(space, values[..., :count])) | (values[..., :count] == 0)
        converged = wanted is not None and bool(xp.all(is_exact))
        keep = known if images is None else min(known, count + SPARE_VECTORS)
        vectors = basis @ rotation[..., :keep]
        residuals = None
        if images is not None:
            outside = project_out(space, (images / size) @ rotation[..., :keep], basis)
            residuals = column_norms(space, outside[..., :count])
            limits = goal.residual_limits(values, count, 2 * SPARE_VECTORS, dimension)
            converged = converged and bool(xp.all(residuals <= limits))
            residuals = goal.relative_residuals(residuals, values)
        if converged or steps >= min(most_steps, _MOST_STEPS):
            rest = (
                None
                if images is None
                else describe_rest(space, values * size, data.trace, None, goal.limit)
            )
            return Spectrum(values * size, vectors, count, converged, rest, residuals)
        if images is None:
            basis = vectors
            continue
        directions = [outside]
        if kept < known:  # the last step's movement
            directions.append(basis[..., kept:] @ rotation[..., kept:, :keep])
        if 4 * keep >= dimension:  # a full basis costs little more, and ends the iteration
            shape = (*vectors.shape[:-1], dimension - keep)
            directions.append(xp.broadcast_to(space.normal(rng, shape[-2:], space.wide), shape))
        search = xp.concat(directions, axis=-1)
        search = search[..., : min(search.shape[-1], dimension - keep)]
        basis = xp.concat([vectors, orthonormalize(space, search, rng, against=vectors)], axis=-1)
        kept = keep
    raise AssertionError("the last step returns")
