"""From a source to fitted parameters: solve, then finish in the same way for every solver."""

from __future__ import annotations

import math

from . import _solvers
from ._accuracy import Report
from ._backend import Array
from ._linalg import nonzero, row_sum, signed_rows
from ._options import Options
from ._parameters import Parameters
from ._solvers import Problem, Spectrum
from ._sources import Source


def fit_source(source: Source, options: Options) -> Parameters:
    """Call this under the `precise` guard. A rule for k is left to the caller."""
    problem = Problem(source, options)
    parameters = _finish(problem, *_solvers.solve(problem))
    if options.fraction is None:
        return parameters
    return parameters.truncate(parameters.count_for(options.fraction)[0])


def _finish(problem: Problem, solver: str, spectrum: Spectrum) -> Parameters:
    data, count, values = problem.data, spectrum.count, spectrum.values
    space, xp = data.space, data.space.xp

    def flat(row: Array, dtype: object = space.real) -> Array:
        return space.cast(row[..., 0, :], dtype)

    total, known = row_sum(space, values), values.shape[-1]
    squares = [values, total, data.diagonal]
    multiplicities = space.ones((*total.shape[:-2], known - count), space.real)
    if spectrum.rest is not None:
        rest, typical = spectrum.rest
        squares, known = [values, typical, total + rest, data.diagonal], known + 1
        multiplicities = xp.concat([multiplicities, flat(rest / nonzero(space, typical))], axis=-1)
    # One array for all, as each operation has a fixed cost that rivals a small fit.
    deviations = xp.sqrt(xp.concat(squares, axis=-1) / data.dof)
    deviations = flat(deviations if data.size is None else deviations * data.size)
    feature_deviations = deviations[..., known + 1 :]
    n_samples = data.statistics.n_samples
    residuals = None if spectrum.residuals is None else flat(spectrum.residuals)
    return Parameters(
        components=signed_rows(space, spectrum.vectors[..., :count]),
        deviations=deviations[..., :count],
        mean=xp.astype(data.mean[..., 0, :], space.dtype, copy=True),  # `Moments` may own it
        scale=space.ones(feature_deviations.shape, space.real)
        if data.scale is None
        else flat(data.scale),
        feature_deviations=feature_deviations,
        total_deviation=deviations[..., known : known + 1],
        discarded=deviations[..., count:known],
        multiplicities=multiplicities,
        dof=flat(space.zeros(total.shape, total.dtype) + data.dof),
        n_samples=n_samples,
        n_slots=min(data.dimension, max(data.rows, math.floor(n_samples))),
        is_centred=data.is_centred,
        is_scaled=data.scale is not None,
        feature_names=problem.source.feature_names,
        report=Report(solver, problem.passes.spent, spectrum.converged, residuals),
    )
