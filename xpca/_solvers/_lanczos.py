"""Block Lanczos iteration: the leading eigenpairs of an operator from a block Krylov space.

See Musco and Musco (2015) for why this needs fewer passes than subspace iteration.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .._accuracy import allowance
from .._backend import Array, Space
from .._linalg import (
    column_norms,
    diagonal,
    falling_eigh,
    nonzero,
    orthonormalize,
    positive_part,
    row_sum,
)
from ._forecast import first_forecast_step, steps_left
from ._goal import PROBES, SPARE_VECTORS, Goal, Spectrum, describe_rest

_MOST_STEPS = 2000


class Operator(Protocol):
    """A positive semi-definite matrix, known by its products."""

    space: Space
    dimension: int
    diagonal: Array
    trace: Array
    product_eps: float

    @property
    def uncentred_squares(self) -> Array | float: ...

    def apply(self, vectors: Array) -> Array: ...


@dataclass(frozen=True)
class Outcome:
    spectrum: Spectrum  # its vectors include some spare ones
    is_resolved: bool  # whether rounding left the values within the promise


class _Krylov:
    """An orthonormal basis Q, T = QᴴAQ, and the part of A·(last block) outside Q.

    A is the operator divided by its trace, so that no square of it overflows.
    """

    def __init__(self, operator: Operator, width: int, rng: np.random.Generator) -> None:
        self._operator, self._rng, self._width = operator, rng, width
        space = self._space = operator.space
        self.size = nonzero(space, operator.trace)
        # Constant columns are kept out, so that their loadings are zero and not merely small.
        varying = space.cast(operator.diagonal > 0, space.wide).mT
        draws = space.normal(rng, (operator.dimension, width + PROBES), space.wide) * varying
        self._probes = draws[..., width:]
        self.basis = orthonormalize(space, draws[..., :width], rng)
        images = operator.apply(space.xp.concat([self.basis, self._probes], axis=-1)) / self.size
        self._probe_images = images[..., width:]
        self.projected = space.zeros((*images.shape[:-2], 0, 0), space.wide)
        self.energies = space.zeros((*images.shape[:-2], 1, 0), space.wide_real)
        self._absorb(images[..., :width])

    def _absorb(self, images: Array) -> None:
        space, xp, old = self._space, self._space.xp, self.projected.shape[-1]
        column = space.adjoint(self.basis) @ images
        self.outside = images - self.basis @ column
        above, corner = column[..., :old, :], column[..., old:, :]
        corner = (corner + space.adjoint(corner)) / 2
        upper = xp.concat([self.projected, above], axis=-1)
        self.projected = xp.concat(
            [upper, xp.concat([space.adjoint(above), corner], axis=-1)], axis=-2
        )
        # The rounding error of a product goes with the size of its result.
        self.energies = xp.concat([self.energies, xp.abs(diagonal(space, corner))], axis=-1)

    def step(self, restart: tuple[Array, Array] | None) -> None:
        """Adds a block. `restart` holds the Ritz values and rotation that replace the basis."""
        space = self._space
        if restart is not None:
            values, rotation = restart
            self.basis = self.basis @ rotation
            self.projected = space.eye(values.shape[-1], space.wide) * values
            self.energies = self.energies @ space.abs2(rotation)
        width = min(self._width, self._operator.dimension - self.basis.shape[-1])
        block = orthonormalize(space, self.outside[..., :width], self._rng, against=self.basis)
        self.basis = space.xp.concat([self.basis, block], axis=-1)
        self._absorb(self._operator.apply(block) / self.size)

    def residuals(self, rotation: Array) -> Array:
        space = self._space
        last = rotation[..., rotation.shape[-2] - self.outside.shape[-1] :, :]
        weighted = (space.adjoint(self.outside) @ self.outside) @ last
        return space.xp.sqrt(
            space.xp.abs(space.xp.sum(space.conj(last) * weighted, axis=-2, keepdims=True))
        )

    def noise(self, values: Array, rotation: Array) -> Array:
        """How far rounding may have moved each Ritz value."""
        space, operator, largest = self._space, self._operator, values[..., :1]
        reach = largest + operator.uncentred_squares / self.size
        energies = self.energies @ space.abs2(rotation)
        return (
            2 * operator.product_eps * space.xp.sqrt(reach * energies)
            + 4 * space.wide_eps * largest
        )

    def squares_beyond(self) -> Array:
        """Hutchinson's estimate of the sum of the squared eigenvalues, less the Ritz values'."""
        space, basis = self._space, self.basis
        inside = space.adjoint(basis) @ self._probes
        images = self._probe_images - self.outside @ inside[..., -self.outside.shape[-1] :, :]
        images = images - basis @ (space.adjoint(basis) @ images)
        coupling = row_sum(space, column_norms(space, self.outside) ** 2)
        return row_sum(space, column_norms(space, images) ** 2) / PROBES + 2 * coupling


def lanczos(
    operator: Operator,
    goal: Goal,
    width: int,
    rng: np.random.Generator,
    most_steps: float = math.inf,
    budget: float = math.inf,
    stride: int = 1,
) -> Outcome | None:
    """Iterates to the goal, or for `most_steps` products, looking at every `stride`-th.

    Gives None as soon as the goal seems more than `budget` products away.
    """
    space, xp, dimension = operator.space, operator.space.xp, operator.dimension
    width = min(width, dimension)
    most_steps = min(most_steps, _MOST_STEPS)
    krylov = _Krylov(operator, width, rng)
    trace = operator.trace / krylov.size
    first_forecast = first_forecast_step(goal, budget)
    for steps in range(1, _MOST_STEPS + 1):
        known = krylov.basis.shape[-1]
        is_complete = known == dimension
        is_last = is_complete or steps >= most_steps
        may_finish = known >= (goal.count or 0) + width and steps % stride == 0
        may_give_up = steps >= first_forecast and (may_finish or steps <= 3)
        if not (is_last or may_finish or may_give_up):
            krylov.step(None)
            continue
        values, rotation = falling_eigh(space, krylov.projected)
        values = positive_part(space, values)
        wanted = goal.count_for(values, trace)
        count = wanted or min(known, goal.limit)
        residuals = krylov.residuals(rotation[..., :count])
        noise = krylov.noise(values, rotation[..., :count])
        limits = goal.residual_limits(values, count, width, dimension) + noise
        shortfall = 0.0 if is_complete else float(xp.max(residuals / nonzero(space, limits)))
        converged = wanted is not None and shortfall <= 1 and (steps > 1 or is_complete)
        if converged and not is_complete and count > width:
            may_hide, is_repeated = _inspect_clusters(
                space, values[..., :count], residuals, noise, width
            )
            if is_repeated and not is_last:
                wider = count + SPARE_VECTORS
                return lanczos(
                    operator, goal, wider, rng, most_steps - steps, budget * width / wider
                )
            converged = not may_hide
        if converged or is_last:
            total, typical = describe_rest(
                space, values, trace, krylov.squares_beyond(), goal.limit
            )
            spectrum = Spectrum(
                values * krylov.size,
                krylov.basis @ rotation[..., : min(known, count + SPARE_VECTORS)],
                count,
                converged,
                (total * krylov.size, typical * krylov.size),
                goal.relative_residuals(residuals, values),
            )
            return Outcome(spectrum, bool(xp.all(noise <= allowance(space, values[..., :count]))))
        if may_give_up:
            rest = describe_rest(space, values, trace, krylov.squares_beyond(), goal.limit)
            if (
                steps > 2 * budget
                or steps_left(goal, values, rest, width, steps, shortfall) > budget
            ):
                return None
        keep = count + max(count // 2, 3 * width)
        must_restart = (
            wanted is not None and keep + max(count * 3, 12 * width) <= known <= dimension - width
        )
        krylov.step((values[..., :keep], rotation[..., :keep]) if must_restart else None)
    raise AssertionError("the last step returns")


def _inspect_clusters(
    space: Space, values: Array, residuals: Array, noise: Array, width: int
) -> tuple[bool, bool]:
    """A block finds at most `width` copies of an eigenvalue, so so many in a row may hide more.

    Returns whether some run is that close for its residuals, and whether it is so close that no
    more steps would part it.
    """
    xp, runs = space.xp, values.shape[-1] - width
    first, last = values[..., :runs], values[..., width - 1 : width - 1 + runs]
    error = allowance(space, values)[..., :runs] + noise[..., :runs]
    blur = 30 * xp.maximum(residuals[..., :runs], residuals[..., width - 1 : width - 1 + runs])
    may_hide = (first - last <= blur + error) & (first - values[..., -1:] > error)
    if not xp.any(may_hide):
        return False, False
    return True, bool(xp.any(may_hide & (first - last <= 2 * error) | may_hide & (blur <= error)))
