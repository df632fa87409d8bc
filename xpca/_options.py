"""The arguments of a fit, checked before any data is read."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

SOLVERS = ("auto", "covariance", "gram", "svd", "randomized")
RULES = ("mle", "gavish-donoho", "kaiser", "parallel")
_PLAIN_TYPES = (str, int, np.bool_, type(None))


@dataclass(frozen=True)
class Options:
    """At most one of `count`, `fraction` and `rule` is set; with none, all components are kept."""

    count: int | None = None
    fraction: float | None = None
    rule: str | None = None
    center: bool = True
    scale: bool = False
    ddof: float = 1
    solver: str = "auto"
    tol: float | None = None
    max_passes: int | None = None
    seed: int | None = 0

    def __post_init__(self) -> None:
        check_choice("solver", self.solver, SOLVERS)
        check_choice("center", self.center, (True, False))
        check_choice("scale", self.scale, (True, False))
        if not 0 <= check_number("ddof", self.ddof) < math.inf:
            raise ValueError(f"ddof must be 0 or more, not {self.ddof}.")
        if self.tol is not None and not 0 < check_number("tol", self.tol) < 1:
            raise ValueError(f"tol must lie between 0 and 1, not {self.tol}; None is the default.")
        if self.max_passes is not None:
            check_integer("max_passes", self.max_passes, least=1)
        if self.seed is not None:
            check_integer("seed", self.seed, least=0)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not isinstance(value, _PLAIN_TYPES) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    return float(value)


def check_integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def parse_components(n_components: Any) -> tuple[int | None, float | None, str | None]:
    """`n_components` as (count, fraction, rule)."""
    if n_components is None:
        return None, None, None
    if isinstance(n_components, str):
        check_choice("A rule for n_components", n_components, RULES)
        return None, None, n_components
    if isinstance(n_components, (int, numbers.Integral)):
        return check_integer("n_components", n_components, least=1), None, None
    if not 0 < check_number("n_components", n_components) <= 1:
        raise ValueError(
            f"n_components={n_components} is out of range: a float is a fraction of the variance, "
            "in (0, 1]. Pass an int for a count."
        )
    return None, float(n_components), None


def check_count(count: int | None, n_rows: int | None, n_features: int) -> None:
    limit = n_features if n_rows is None else min(n_rows, n_features)
    if count is not None and count > limit:
        rows = "" if n_rows is None else f"{n_rows} rows and "
        raise ValueError(
            f"n_components={count} is out of range: data with {rows}{n_features} features has "
            f"at most {limit} components. Ask for fewer."
        )


def check_k(k: Any, limit: int) -> int:
    if k is not None and check_integer("k", k, least=1) > limit:
        raise ValueError(f"k={k} is out of range: this matrix has at most {limit} components.")
    return limit if k is None else int(k)
