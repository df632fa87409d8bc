"""Fast, accurate PCA and SVD on NumPy, PyTorch, CuPy and JAX."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from ._accuracy import AccuracyWarning
from ._fit import fit
from ._load import load
from ._model import Model
from ._moments import Moments
from ._power import power_iteration
from ._preparation import center, covariance, variance_explained
from ._svd import randomized_svd, svd
from ._symmetric import eigh, fit_covariance

__version__ = "0.1.0"

__all__ = [
    "AccuracyWarning",
    "Model",
    "Moments",
    "center",
    "covariance",
    "eigh",
    "fit",
    "fit_covariance",
    "load",
    "power_iteration",
    "randomized_svd",
    "svd",
    "variance_explained",
]


def __getattr__(name: str) -> _ModuleType:
    """Imports an optional module when it is first named."""
    if name in ("nn", "plot", "sklearn"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
