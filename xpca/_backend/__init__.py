"""All that the Array API standard lacks. Only this package tells array libraries apart."""

from ._guard import precise, user_settings
from ._kernels import (
    column_squares,
    column_sums,
    eigh,
    for_products,
    inner_products,
    mirror,
    svd,
    upper_products,
)
from ._libraries import (
    contiguous,
    detach,
    flatten_rows,
    freeze,
    is_array,
    is_dask,
    is_frame,
    is_sparse,
    is_stored,
    is_traced,
    needs_gradient,
    plain_array,
    require,
    to_floats,
    to_numpy,
    transfer,
)
from ._machine import Machine, memory_bytes
from ._space import Array, Space, space_of
from ._sparse import Csr

__all__ = [
    "Array",
    "Csr",
    "Machine",
    "Space",
    "column_squares",
    "column_sums",
    "contiguous",
    "detach",
    "eigh",
    "flatten_rows",
    "for_products",
    "freeze",
    "inner_products",
    "is_array",
    "is_dask",
    "is_frame",
    "is_sparse",
    "is_stored",
    "is_traced",
    "memory_bytes",
    "mirror",
    "needs_gradient",
    "plain_array",
    "precise",
    "require",
    "space_of",
    "svd",
    "to_floats",
    "to_numpy",
    "transfer",
    "upper_products",
    "user_settings",
]
