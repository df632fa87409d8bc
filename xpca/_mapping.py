"""A function of complete rows, applied to the user's data for a fitted model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ._analysis.density import on_completed
from ._backend import Array
from ._blocks import Block
from ._parameters import Parameters
from ._rows import RowMap


def map_rows(
    parameters: Parameters,
    x: Any,
    function: Callable[[Block], Array],
    outputs: int | None,
    output_names: tuple[str, ...] | None,
    allows_nan: bool | None = None,
) -> Any:
    """With `allows_nan` unset, a model that accepts missing cells fills them in for `function`."""
    if allows_nan is None:
        allows_nan = parameters.accepts_missing
        function = partial(on_completed, parameters, function) if allows_nan else function
    return RowMap(
        function,
        parameters.space,
        parameters.leading,
        parameters.n_features,
        parameters.feature_names,
        outputs,
        output_names,
        allows_nan,
    )(x)
