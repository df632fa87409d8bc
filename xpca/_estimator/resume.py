"""Moments from a fitted model, so that more rows can follow a fit."""

from __future__ import annotations

import math

from .. import _backend
from .._linalg import diagonal, positive_part, power_of_two_above
from .._moments import Moments
from .._parameters import Parameters
from .._statistics import Statistics


def is_resumable(parameters: Parameters) -> bool:
    """Whether the components hold all of the variance, and so determine the moments."""
    with _backend.precise(parameters.space):
        return parameters.report.converged and not bool(parameters.discarded_share()[0] > 0)


def moments_of(parameters: Parameters) -> Moments:
    """What the components leave out of each feature is taken to be uncorrelated."""
    space, xp, width = parameters.space, parameters.space.xp, parameters.n_features
    assert parameters.n_samples is not None
    with _backend.precise(space):
        wide = parameters.map_arrays(lambda array: space.cast(array, space.wide))
        spreads = wide.feature_deviations * wide.scale
        unit = power_of_two_above(space, xp.maximum(spreads, xp.abs(wide.mean))[None, :])
        root_dof = xp.sqrt(wide.dof)
        gain = wide.scale / unit * root_dof * space.cast(spreads > 0, space.wide)
        factor = wide.components * wide.deviations[:, None] * gain
        scatter = factor.mT @ factor
        if not is_resumable(parameters):
            left_out = (spreads / unit * root_dof) ** 2 - diagonal(space, scatter)
            scatter = scatter + space.eye(width, space.wide) * positive_part(space, left_out)
        squares = diagonal(space, scatter)
        statistics = Statistics(
            space=space,
            form="scatter",
            rows=max(parameters.n_slots, math.floor(parameters.n_samples)),
            weight=space.zeros((1, 1), space.wide) + parameters.n_samples,
            mean=wide.mean / unit,
            mean_rest=xp.zeros_like(unit),
            squares=squares,
            matrix=scatter,
            rounding=squares * space.wide_eps,
            unit=unit,
        )
    return Moments(statistics, space, width, None)
