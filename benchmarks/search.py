"""Finding a peer's fastest setting that reaches an error of 1e-4, within a cap on time.

The reference spectrum tells about how many iterations each width needs, and a count of operations
tells which settings are worth a try. Trials decide.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from . import contenders
from .measure import ACCURATE, Entry, Result, fastest, measure, timed
from .settings import Settings
from .workloads import Workload


@dataclass(frozen=True)
class Candidate:
    operations: float  # roughly, as flops of a large product
    options: dict[str, Any]
    steps: str | None = None  # the option that counts iterations


@cache
def flop_rate() -> float:
    x = np.ones((1024, 1024), np.float32)
    return 2 * 1024**3 / min(timed(lambda: x @ x)[1] for _ in range(3))


def tuned_sklearn(name: str, workload: Workload, default: Result, settings: Settings) -> Result:
    n, d = workload.x.shape[-2:]
    k, cells = workload.count, math.prod(workload.x.shape)
    if workload.batch_rows:  # exact only if it keeps every component
        candidates = [Candidate(0, {"n_components": min(d, workload.batch_rows)})]
    else:
        candidates = [
            Candidate(cells * d + 12 * d**3, {"svd_solver": "covariance_eigh"}),
            Candidate(
                (100 * workload.x.nnz if workload.is_sparse else 50 * cells) * (3 * k + 20),
                {"svd_solver": "arpack", "tol": 1e-2},
            ),
        ]
    if not workload.batch_rows and not workload.is_sparse:
        candidates.append(Candidate(12 * cells * min(n, d), {"svd_solver": "full"}))
        for width, steps, operations in _subspace_iterations(workload):
            options = {"svd_solver": "randomized", "n_oversamples": max(1, width - k)}
            candidates.append(
                Candidate(operations, {**options, "iterated_power": steps}, "iterated_power")
            )
    if isinstance(workload.k, float):
        direct = ("covariance_eigh", "full")
        candidates = [c for c in candidates if c.options["svd_solver"] in direct]
    return _search(
        name,
        partial(contenders.sklearn, workload),
        candidates,
        flop_rate(),
        workload,
        default,
        settings,
    )


def tuned_lowrank(
    name: str,
    prepare: Callable[..., Entry],
    workload: Workload,
    default: Result,
    settings: Settings,
) -> Result:
    plans = _subspace_iterations(workload)
    candidates = [Candidate(cost, {"q": q, "niter": steps}, "niter") for q, steps, cost in plans]
    # The default's time says how fast this device does such work.
    rate = _iteration_operations(workload, workload.count, 2) / (default.seconds or math.inf)
    return _search(name, prepare, candidates, rate, workload, default, settings)


def _iteration_operations(workload: Workload, width: int, steps: int) -> float:
    n, d = workload.x.shape[-2:]
    cells = 20 * workload.x.nnz if workload.is_sparse else n * d
    return (steps + 1.5) * (4 * cells * (width + 16) + 20 * (n + d) * width**2)


def _subspace_iterations(workload: Workload) -> list[tuple[int, int, float]]:
    """(width, steps, operations). The error falls as (λ[width] / λ[k − 1])^(2·steps + 1)."""
    k, (n, d) = workload.count, workload.x.shape[-2:]
    spectrum = workload.expected.reshape(-1, workload.expected.shape[-1])[0]
    plans = []
    for width in {min(width, n, d) for width in (k + 10, 2 * k + 10, 4 * k + 10)} | {min(n, d)}:
        steps = 0
        if width < min(n, d):
            gap = np.clip(spectrum[min(width, len(spectrum) - 1)] / spectrum[k - 1], 1e-9, 0.99)
            steps = math.ceil((math.log(ACCURATE) / math.log(gap) - 1) / 2)
        plans.append((width, steps, _iteration_operations(workload, width, steps)))
    return plans


def _search(
    name: str,
    prepare: Callable[..., Entry],
    candidates: list[Candidate],
    rate: float,
    workload: Workload,
    default: Result,
    settings: Settings,
) -> Result:
    if default.seconds is None:
        return replace(default, contender=name)
    trials, spent, once = [(default, None)], 0.0, replace(settings, budget=0)

    def best() -> Result | None:
        return fastest([trial for trial, _ in trials if trial.is_accurate])

    for candidate in sorted(candidates, key=lambda candidate: candidate.operations):
        options, steps = candidate.options, candidate.steps
        guess = candidate.operations / rate
        limit = 1.5 * best().seconds if best() else 1.5 * settings.cap
        while options and guess < limit and spent < settings.cap:
            trial = measure(name, partial(prepare, **options), workload.expected, once)
            is_new = all(options != tried for _, tried in trials)
            trials.append((trial, options))
            spent += trial.seconds or 0
            if not (steps and trial.seconds and is_new):
                break
            if not trial.is_accurate and not (best() and best().seconds < trial.seconds):
                options = {**options, steps: options[steps] + 1 + options[steps] // 4}
            elif trial is best() and trial.error < ACCURATE / 4 and options[steps] > 0:
                options = {**options, steps: options[steps] - 1}
            else:
                break

    winner = best() or min((t for t, _ in trials if t.seconds), key=lambda trial: trial.error)
    options = next(options for trial, options in trials if trial is winner)
    if options is None:
        winner = replace(default, contender=name, note="the default")
    elif winner.seconds < 2 * settings.budget:
        winner = measure(name, partial(prepare, **options), workload.expected, settings)
    if not winner.is_accurate:
        winner.note += f"; no setting reached 1e-4 in a search of {settings.cap:g} s"
    return winner
