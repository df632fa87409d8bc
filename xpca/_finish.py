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
        return xp.astype(row[..., 0, :], dtype)

    def deviations(squares: Array) -> Array:
        result = xp.sqrt(squares / data.dof)
        return flat(result if data.size is None else result * data.size)

    total = row_sum(space, values)
    discarded = values[..., count:]
    multiplicities = xp.ones_like(discarded)
    if spectrum.rest is not None:
        rest, typical = spectrum.rest
        total = total + rest
        discarded = xp.concat([discarded, typical], axis=-1)
        multiplicities = xp.concat([multiplicities, rest / nonzero(space, typical)], axis=-1)
    n_samples = data.statistics.n_samples
    residuals = None if spectrum.residuals is None else flat(spectrum.residuals)
    return Parameters(
        components=signed_rows(space, spectrum.vectors[..., :count]),
        deviations=deviations(values[..., :count]),
        mean=flat(data.mean, space.dtype),
        scale=flat(xp.ones_like(data.diagonal) if data.scale is None else data.scale),
        feature_deviations=deviations(data.diagonal),
        total_deviation=deviations(total),
        discarded=deviations(discarded),
        multiplicities=flat(multiplicities),
        dof=flat(xp.zeros_like(total) + data.dof),
        n_samples=n_samples,
        n_slots=min(data.dimension, max(data.rows, math.floor(n_samples))),
        is_centred=data.is_centred,
        is_scaled=data.scale is not None,
        feature_names=problem.source.feature_names,
        report=Report(solver, problem.passes.spent, spectrum.converged, residuals),
    )
