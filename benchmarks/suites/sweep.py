"""Whether `auto` picks well: a grid of shapes, counts and spectra, against each explicit solver."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ..contenders import ours
from ..measure import Comparison, Entry, Result, Skipped, fastest, in_turns, measure
from ..search import flop_rate
from ..settings import Settings
from ..workloads import Workload, synthetic

_SHAPES = ((200_000, 64), (40_000, 384), (12_000, 1024), (4000, 2500), (1500, 6000), (300, 30_000))
_SPECTRA = {"steep": 1.5, "gentle": 0.5, "flat": 0}
_COMPONENTS = (5, 50, 0.6, 0.9)
_SOLVERS = ("covariance", "gram", "randomized", "svd")
_MOST_SLOWDOWN = 1.3


def run(settings: Settings) -> Iterator[Comparison]:
    settings = replace(settings, budget=settings.budget / 4)
    slowdowns = {}
    for (n, d), (spectrum, decay), k in itertools.product(_SHAPES, _SPECTRA.items(), _COMPONENTS):
        name = f"{spectrum}-{n}x{d}-k{k}"
        if not settings.wants(name):
            continue
        workload = replace(synthetic(n, d, k, settings, decay), label=spectrum)
        auto = _measure("auto", workload, None, settings)
        rivals = [_measure(solver, workload, auto, settings) for solver in _SOLVERS if auto.seconds]
        best = fastest([rival for rival in rivals if _keeps_promise(rival, workload)])
        if best:
            in_turns([auto, best], settings)
        remark = "" if _keeps_promise(auto, workload) else "auto broke the accuracy promise. "
        if best:
            slowdowns[name] = auto.seconds / best.seconds
            if slowdowns[name] > _MOST_SLOWDOWN:
                remark += f"auto took {slowdowns[name]:.2f}× the time of {best.contender}."
        baseline = best and best.contender
        yield Comparison(name, workload.title, [auto, *rivals], baseline, workload.nbytes, remark)
    if slowdowns:
        worst = max(slowdowns, key=slowdowns.get)
        within = sum(slowdown <= _MOST_SLOWDOWN for slowdown in slowdowns.values())
        remark = (
            f"auto is within {_MOST_SLOWDOWN}× of the best solver on {within} of {len(slowdowns)} "
            f"workloads. Median {np.median(list(slowdowns.values())):.2f}×; "
            f"worst {slowdowns[worst]:.2f}×, on {worst}."
        )
        yield Comparison("summary", "all workloads", remark=remark)


def _measure(solver: str, workload: Workload, auto: Result | None, settings: Settings) -> Result:
    prepare = partial(_entry, solver, workload, auto)
    return measure(f"xpca, {solver}", prepare, workload.expected, settings)


def _entry(solver: str, workload: Workload, auto: Result | None) -> Entry:
    if auto is not None and _least_operations(solver, workload) > 2 * auto.seconds * flop_rate():
        raise Skipped("its arithmetic alone would take twice as long as auto")
    return ours(workload, workload.x, solver=solver)


def _least_operations(solver: str, workload: Workload) -> float:
    """On the low side, and apart from xpca's cost model, which is what is on trial."""
    (n, d), k = workload.x.shape, workload.count
    if solver == "randomized":  # a Krylov space of 3k vectors, and its orthogonalisation
        return 4 * n * d * (3 * k + 64) + 40 * d * k**2
    if solver == "svd":  # a QR and an SVD, in float64
        return 8 * n * d * min(n, d) + 20 * min(n, d) ** 3
    order = d if solver == "covariance" else n
    return n * d * order + order**2 * min(8 * order, 30 * k + 500)


def _keeps_promise(result: Result, workload: Workload) -> bool:
    """The promise on singular values, as a relative error of the smallest variance kept."""
    if result.error is None or "AccuracyWarning" in result.note:
        return False
    spread = np.sqrt(workload.expected[0] / workload.expected[workload.count - 1])
    return bool(result.error <= 2 * (5e-5 + 10 * np.finfo(np.float32).eps * spread))
