"""`fit`: check the arguments, open the data, solve, and warn if the promise was not kept."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

from . import _backend
from ._accuracy import AccuracyWarning, Report
from ._analysis.missing import check_ppca, fit_ppca
from ._analysis.rules import check_rule, count_by_rule
from ._finish import fit_source
from ._model import Model
from ._moments import open_input
from ._options import Options, check_choice, parse_components
from ._parameters import Parameters
from ._sources import Reading, Source


def fit(
    x: Any,
    n_components: int | float | str | None = None,
    *,
    center: bool = True,
    scale: bool = False,
    weights: Any = None,
    ddof: float = 1,
    solver: str = "auto",
    tol: float | None = None,
    max_passes: int | None = None,
    seed: int | None = 0,
    leading_axes: str | None = None,
    missing: str = "raise",
    group: Any = None,
    progress: bool | None = None,
) -> Model:
    """Fits a PCA to the rows of `x`. The model stays in the library and on the device of `x`.

    Args:
        x: (n, d) data: an array, a sparse matrix, a DataFrame, a Dask, h5py or zarr array, an
            iterable of batches, or `Moments`.
        n_components: None for min(n, d); an int for that many; a float in (0, 1] for the fewest
            that explain that share of the variance; or a rule: "mle", "gavish-donoho", "kaiser"
            or "parallel".
        center: Whether to subtract the mean.
        scale: Whether to divide each feature by its standard deviation.
        weights: (n,) frequency weights: a weight of 2 equals the row twice.
        ddof: Variances are divided by n − ddof.
        solver: "auto", "covariance", "gram", "svd" or "randomized".
        tol: The relative residual at which iteration stops; by default 1e-3 in float32 and 1e-6
            in float64. For "ppca", the relative change of the model: 1e-5 and 1e-6.
        max_passes: A cap on passes over the data.
        seed: Seeds the random start of an iteration. No global generator is touched.
        leading_axes: For more than two axes: "pool" if all leading ones are rows, or "batch" for
            one fit of each matrix.
        missing: For NaN cells: "raise", "drop" their rows, or fit around them by "ppca",
            which needs a count and gives maximum-likelihood variances (over n, whatever `ddof`).
        group: A torch.distributed process group; `x` is then this rank's rows.
        progress: Whether to show a bar; by default, on long work in a terminal or notebook.

    Warns:
        AccuracyWarning: If a cap on passes, or a one-shot stream, kept the answer short of the
            accuracy promise.

    >>> import numpy as np, xpca
    >>> x = np.array([[-1.0, -1], [1, -1], [2, 2], [-1, 2], [-1, -2]])
    >>> xpca.fit(x).explained_variance.round(6)
    array([4. , 1.5])
    """
    try:
        count, fraction, rule = parse_components(n_components)
        options = Options(count, fraction, rule, center, scale, ddof, solver, tol, max_passes, seed)
        check_choice("leading_axes", leading_axes, (None, "pool", "batch"))
        check_choice("missing", missing, ("raise", "drop", "ppca"))
        check_choice("progress", progress, (None, True, False))
        if missing == "ppca":
            check_ppca(options, leading_axes, group)
    except (TypeError, ValueError) as error:
        if group is not None:  # the other ranks would wait for this one
            from ._sources.torch_distributed import raise_on_all_ranks

            raise_on_all_ranks(group, error)
        raise
    reading = Reading(weights, leading_axes, missing == "drop", progress)
    if missing == "ppca":
        source = open_input(x, reading)
        with _backend.precise(source.space):
            parameters = fit_ppca(source, options)
    elif group is None:
        parameters = fit_parameters(x, open_input(x, reading), options)
    else:
        from ._sources.torch_distributed import solve_on_all_ranks

        parameters = solve_on_all_ranks(
            group, partial(open_input, x, reading), partial(_fit_opened, options=options), options
        )
    warn_unless_converged(parameters.report, max_passes)
    return Model(parameters)


def fit_parameters(x: Any, source: Source, options: Options) -> Parameters:
    """The fit of `source`, which was opened on `x`, with a gradient if `x` asks for one."""
    parameters = _fit_opened(source, options)
    if _backend.needs_gradient(x) and _backend.is_array(x):
        from ._gradient import attach_gradient

        return attach_gradient(x, source, options, parameters)
    return parameters


def _fit_opened(source: Source, options: Options) -> Parameters:
    with _backend.precise(source.space):
        check_rule(options.rule, source.block)
        parameters = fit_source(source, options)
        if options.rule is None:
            return parameters
        return parameters.truncate(count_by_rule(options.rule, parameters, source.block, options))


def warn_unless_converged(report: Report, max_passes: int | None) -> None:
    """Call this from a public function, so that the warning points at the user's line."""
    if report.converged:
        return
    if max_passes is not None and report.passes >= max_passes - 1:
        advice = f"max_passes={max_passes} stopped it. Raise the cap, or remove it."
    elif report.passes == 1:
        advice = (
            "one pass cannot resolve its smallest components. Ask for fewer, or pass rows that "
            'can be read again, or give xpca.fit the one-shot stream with solver="svd".'
        )
    else:
        advice = "its iteration did not settle. Ask for fewer components, or use another solver."
    message = f"The {report.solver} solver may be short of the accuracy promise: {advice}"
    warnings.warn(message, AccuracyWarning, stacklevel=3)
