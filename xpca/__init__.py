"""Fast, accurate PCA and SVD on NumPy, PyTorch, CuPy and JAX."""

from ._accuracy import AccuracyWarning
from ._fit import fit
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
    "power_iteration",
    "randomized_svd",
    "svd",
    "variance_explained",
]
