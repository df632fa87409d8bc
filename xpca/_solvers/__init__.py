"""The solvers, each written once for every back end and kind of input."""

from ._goal import Spectrum
from ._passes import Centring
from ._problem import Problem
from .auto import check_fits_in_memory, solve

__all__ = ["Centring", "Problem", "Spectrum", "check_fits_in_memory", "solve"]
