"""Choosing a route by cost, refusing one that cannot work, and changing route when one is slow."""

from __future__ import annotations

import math

from .._backend import memory_bytes
from .._sources import Source
from . import _costs, covariance, gram, randomized, svd
from ._glance import least_count, seems_steep
from ._goal import Spectrum
from ._problem import Problem

_SOLVERS = {
    "covariance": covariance.solve,
    "gram": gram.solve,
    "svd": svd.solve,
    "randomized": randomized.solve,
}
_ALWAYS_SMALL = 128
_NEAR_TIE = 0.85
_WIDE_SLOWDOWN = 1.5


def solve(problem: Problem) -> tuple[str, Spectrum]:
    """The answer, and the name of the solver that gave it."""
    asked = problem.options.solver
    if asked != "auto":
        if (obstacle := _obstacle(problem, asked)) is not None:
            raise ValueError(f'solver="{asked}" {obstacle}')
        return asked, _SOLVERS[asked](problem)
    source = problem.source
    is_narrow = source.n_features <= min(_ALWAYS_SMALL, source.n_rows or math.inf)
    if is_narrow and problem.passes.left > 1 and source.stored_share is None:
        return "covariance", covariance.solve(problem)
    if source.n_rows is None and problem.passes.left > 2 and _obstacle(problem, "covariance"):
        problem.read("diagonal")  # counts the rows, on which the other routes depend
    problem.least_count = least_count(problem)
    name, seconds = _best_direct(problem)
    if _may_iterate(problem, name):
        spectrum = randomized.attempt(problem, _iteration_budget(problem, seconds))
        if spectrum is not None:
            return "randomized", spectrum
    if name is None:
        raise ValueError(
            f"No solver suits this data: the covariance {_obstacle(problem, 'covariance')}"
        )
    return name, _SOLVERS[name](problem)


def _best_direct(problem: Problem) -> tuple[str | None, float]:
    source = problem.source
    is_wide = source.n_rows is not None and source.n_rows < source.n_features
    seconds = {}
    if not _obstacle(problem, "covariance"):
        seconds["covariance"] = _costs.covariance_seconds(problem)
    if is_wide and not _obstacle(problem, "gram"):
        seconds["gram"] = _costs.gram_seconds(problem)
    elif is_wide and source.stored_share is None and not _obstacle(problem, "svd"):
        seconds["svd"] = 20 * _costs.gram_seconds(problem)
    if not seconds:
        return None, math.inf
    name = min(seconds, key=lambda name: seconds[name])
    if name == "covariance" and _needs_one_exact_pass(problem):
        name = "svd"
    return name, seconds.get(name, math.inf)


def _iteration_budget(problem: Problem, direct_seconds: float) -> float:
    """A near tie goes to the direct route, unless the data is so steep that it would be slow."""
    guess = min(_costs.iteration_seconds(problem), _costs.davidson_seconds(problem))
    if guess < _NEAR_TIE * direct_seconds:
        return direct_seconds
    return _WIDE_SLOWDOWN * direct_seconds if seems_steep(problem) else 0.0


def _needs_one_exact_pass(problem: Problem) -> bool:
    """With one pass and no wider dtype to square in, only QR is sure to keep small components."""
    source = problem.source
    if problem.passes.left > 1 or source.space.can_widen:
        return False
    has_rows = source.is_replayable or source.head() is not None
    return has_rows and not covariance.is_head_resolved(problem)


def _may_iterate(problem: Problem, direct: str | None) -> bool:
    if _obstacle(problem, "randomized"):
        return False
    # Under a cap, a direct route is sure to finish and an iteration is not.
    return direct is None or problem.options.max_passes is None


def _obstacle(problem: Problem, name: str) -> str | None:
    """Why the solver cannot run, and what to do about it."""
    source = problem.source
    replay = "a source that can be read again, such as a list, a DataLoader or a file"
    if name in ("randomized", "gram") and not source.is_replayable:
        return (
            "reads the data more than once, but a one-shot iterator or Moments can be read only "
            f'once. Use solver="covariance", or pass {replay}.'
        )
    if name == "randomized":
        return _too_large(
            source, _costs.expected_count(problem), source.n_features, "Ask for fewer components."
        )
    instead = 'Use solver="randomized" with a few components'
    instead += "." if source.is_replayable else f", on {replay}."
    if name == "covariance":
        return _too_large(source, source.n_features, source.n_features, instead)
    if name == "svd":
        return _too_large(
            source, min(source.n_rows or math.inf, source.n_features), source.n_features, instead
        )
    if not source.has_columns or source.n_rows is None:
        return 'needs whole columns, which this source does not offer. Use solver="auto".'
    if problem.passes.left + problem.has_read < gram.LEAST_PASSES:
        return f'needs {gram.LEAST_PASSES} passes. Raise max_passes, or use solver="auto".'
    return _too_large(source, source.n_rows, source.n_rows, 'Use solver="auto".')


def _too_large(source: Source, rows: float, columns: int, instead: str) -> str | None:
    needed = _costs.matrix_bytes(source, 1) * rows * columns
    if needed < 2**28:
        return None
    memory = memory_bytes(source.space)
    if needed <= memory and rows <= source.space.machine.largest_eigh:
        return None
    return (
        f"would need to decompose a {rows:,}×{columns:,} matrix, with about {needed / 1e9:,.0f} GB "
        f"of memory, which is beyond this device ({memory / 1e9:,.0f} GB). {instead}"
    )


def check_fits_in_memory(source: Source, subject: str) -> None:
    """Refuses a d×d matrix that could not be held."""
    order = source.n_features
    instead = "Use xpca.fit on the rows with a few components, which forms no such matrix."
    if (obstacle := _too_large(source, order, order, instead)) is not None:
        raise ValueError(f"{subject} {obstacle}")
