"""Probabilistic PCA of incomplete rows: its likelihood maximised by accelerated EM."""

from __future__ import annotations

from .. import _backend
from .._accuracy import Report, is_null
from .._backend import Array, Space
from .._finish import fit_source
from .._linalg import nonzero, row_sum, signed_rows
from .._options import Options, check_count
from .._parameters import Parameters
from .._sources import Source
from .em import Point, Search
from .incomplete import Columns, ZeroFilled, describe_columns

_MOST_PASSES = 1000


def check_ppca(options: Options, leading_axes: str | None, group: object) -> None:
    """Refuses what probabilistic PCA does not offer, before any data is opened."""
    instead = 'or use missing="drop".'
    if options.fraction is not None or options.rule is not None:
        raise ValueError(
            'missing="ppca" needs n_components as a count, not a fraction or a rule, since the '
            f"likelihood is maximised for that count. Pass an int, {instead}"
        )
    if leading_axes == "batch":
        raise ValueError(f'missing="ppca" fits no stacks. Fit each matrix by itself, {instead}')
    if group is not None:
        raise ValueError(f'missing="ppca" does not work with group=. Use a Dask array, {instead}')
    if options.max_passes == 1:
        raise ValueError(f'missing="ppca" needs two passes to start. Raise max_passes, {instead}')


def fit_ppca(source: Source, options: Options) -> Parameters:
    """Call this under the `precise` guard, after `check_ppca`."""
    if not source.is_replayable:
        raise ValueError(
            'missing="ppca" reads the rows many times, but a one-shot iterator or Moments cannot '
            'be read again. Pass an array, a list of batches or a file, or use missing="drop".'
        )
    if source.space.is_complex:
        raise TypeError('missing="ppca" needs real data, not complex. Use missing="drop".')
    check_count(options.count, source.n_rows, source.n_features)
    columns = describe_columns(source, options)
    count = options.count or source.n_features
    if count >= columns.rows - options.center:
        raise ValueError(
            f'Too few rows for missing="ppca": {columns.rows} leave nothing from which to estimate '
            f"the noise around {count} components. Ask for fewer components, or give more rows."
        )
    most_passes = options.max_passes or _MOST_PASSES
    start = _fit_start(source, columns, count, options, most_passes - 1)
    search = Search(source, columns, start, count)
    passes = 1 + start.report.passes
    point, steps, converged = search.run(_tolerance(source.space, options), most_passes - passes)
    report = Report("ppca", passes + steps, converged)
    return _finish(source, columns, point, _discarded_shape(search, start, count), report)


def _tolerance(space: Space, options: Options) -> float:
    """EM's error is of the order of its step, not of its square, so the default is tighter."""
    return max(options.tol or (1e-5 if space.eps > 1e-10 else 1e-6), 400 * space.wide_eps)


def _fit_start(
    source: Source, columns: Columns, count: int, options: Options, most_passes: int
) -> Parameters:
    """Plain PCA with means for the missing cells, and with more components than are wanted."""
    cap = None if options.max_passes is None else min(most_passes, max(3, most_passes // 3))
    rough = Options(
        count=min(2 * count + 8, source.n_features, columns.rows),
        center=False,
        ddof=0,
        solver=options.solver,
        tol=1e-2,
        max_passes=cap,
        seed=options.seed,
    )
    return fit_source(ZeroFilled(source, columns), rough)


def _discarded_shape(search: Search, start: Parameters, count: int) -> tuple[Array, Array]:
    """Relative variances and their multiplicities. The likelihood fixes only their sum."""
    space = start.space
    if search.discarded is not None:
        return search.discarded, space.xp.ones_like(search.discarded)
    start = start.truncate(count)
    shares = space.cast(start.shares(start.discarded), space.wide)
    return shares, space.cast(start.multiplicities, space.wide)


def _finish(
    source: Source, columns: Columns, point: Point, rest: tuple[Array, Array], report: Report
) -> Parameters:
    space, xp, (count, width) = source.space, source.space.xp, point.factors.shape
    _, strengths, axes = _backend.svd(space, point.factors)
    noise = point.deviation[0, :]
    is_rounding = is_null(space, noise, 0.0, nonzero(space, strengths[:1]))
    noise = noise * space.cast(~is_rounding, noise.dtype)
    deviations, observed = xp.hypot(strengths, noise), columns.deviations[0, :]
    # A feature's observed cells may vary less than its loadings, but no correlation may pass 1.
    explained = xp.sqrt(xp.sum((axes * deviations[:, None]) ** 2, axis=0))
    features = xp.where(observed > 0, xp.maximum(observed, explained), observed)
    shape, multiplicities = rest
    whole = row_sum(space, shape * multiplicities)
    discarded = noise * xp.sqrt(shape * (width - count) / nonzero(space, whole))
    if not xp.all(whole > 0):
        discarded, multiplicities = noise, xp.ones_like(noise) * (width - count)

    def in_units(deviations: Array) -> Array:
        return space.cast(deviations * columns.size[0, :], space.real)

    weight = float(columns.weight[0, 0])
    return Parameters(
        components=signed_rows(space, axes.mT),
        deviations=in_units(deviations),
        mean=space.cast((columns.shift + point.mean * columns.unit)[0, :], space.dtype),
        scale=space.cast(columns.scale[0, :], space.real),
        feature_deviations=in_units(features),
        total_deviation=in_units(xp.sqrt(row_sum(space, strengths**2) + width * noise**2)),
        discarded=in_units(discarded),
        multiplicities=space.cast(multiplicities, space.real),
        dof=space.cast(columns.weight[0, :], space.real),
        n_samples=int(weight) if weight.is_integer() else weight,
        n_slots=width,
        is_centred=columns.is_centred,
        is_scaled=columns.is_scaled,
        feature_names=source.feature_names,
        report=report,
        accepts_missing=True,
    )
