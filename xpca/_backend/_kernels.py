"""Products and decompositions whose best form differs between back ends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ._space import Array, Space

# A running float32 sum drifts in proportion to its length when values repeat, so long sums are
# cut into chains of these lengths. OpenBLAS does that inside a product; MKL and cuBLAS may not.
_SUM_CHAIN = 256
_PRODUCT_CHAIN = 1024
_LEAST_STRIP_WIDTH = 32
_MOST_STRIPS = 6
_HAS_OPENBLAS = "openblas" in np.show_config("dicts")["Build Dependencies"]["blas"]["name"]


def is_blas_ready(x: Array) -> bool:
    """Whether `x` is a NumPy array with strides that BLAS takes."""
    return isinstance(x, np.ndarray) and x.itemsize in x.strides[-2:] and min(x.strides) > 0


def for_products(x: Array) -> Array:
    """`x`, copied if its strides would keep NumPy from using BLAS."""
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) and not is_blas_ready(x) else x


def _in_chains(space: Space, total: Callable[..., Array], chain: int, *arrays: Array) -> Array:
    """`total(*arrays)`, which sums over rows, taken `chain` rows at a time."""
    xp = space.xp
    rows = arrays[0].shape[-2]
    if rows < 2 * chain:
        return total(*arrays)
    whole = rows - rows % chain
    chains = (
        xp.reshape(a[..., :whole, :], (*a.shape[:-2], whole // chain, chain, a.shape[-1]))
        for a in arrays
    )
    parts = total(*chains)
    wide = space.wide if xp.isdtype(parts.dtype, "complex floating") else space.wide_real
    result = xp.sum(parts, axis=-3, dtype=wide)
    return result if whole == rows else result + total(*(a[..., whole:, :] for a in arrays))


def column_sums(space: Space, a: Array) -> Array:
    """(..., r, d) to (..., 1, d)."""

    def total(a: Array) -> Array:
        if space.library == "numpy":  # whose `sum` over rows is several times slower
            return space.ones((1, a.shape[-2]), a.dtype) @ a
        return space.xp.sum(a, axis=-2, keepdims=True)

    if space.library == "torch":  # sums in a cascade by itself
        return total(a)
    return _in_chains(space, total, _SUM_CHAIN if space.library == "numpy" else _SUM_CHAIN // 4, a)


def column_squares(space: Space, a: Array) -> Array:
    """Squared column norms: (..., r, d) to (..., 1, d)."""
    if space.library != "numpy" or space.is_complex:
        return column_sums(space, space.abs2(a))
    return _in_chains(
        space, lambda a: np.einsum("...ij,...ij->...j", a, a)[..., None, :], _SUM_CHAIN, a
    )


def inner_products(space: Space, a: Array, b: Array) -> Array:
    """aᴴb for tall arrays, in their dtype or wider."""
    if space.library == "numpy" and _HAS_OPENBLAS and min(a.shape[-1], b.shape[-1]) > 1:
        return space.adjoint(a) @ b
    # Longer chains for wide arrays keep the partial products smaller than the arrays.
    chain = max(_PRODUCT_CHAIN, 2 * min(a.shape[-1], b.shape[-1]))
    if not space.machine.is_accelerator and a.shape[-1] * b.shape[-1] >= 64**2:
        chain *= 4  # a CPU's kernel for a large result works in blocks of its own
    return _in_chains(space, lambda a, b: space.adjoint(a) @ b, chain, a, b)


def quick_width(space: Space, width: int) -> int:
    """How many vectors, `width` or more, to multiply a dense tile by. More can be faster."""
    is_mkl = space.library == "torch" and not space.machine.is_accelerator
    return 16 * -(-width // 16) if is_mkl else width


def _narrowest_strip(space: Space) -> int:
    return _LEAST_STRIP_WIDTH * (4 if space.machine.is_accelerator else 1)


def _uses_strips(space: Space, width: int) -> bool:
    # NumPy sends aᵀa to syrk, which already does half the work. JAX cannot fill in an array.
    return space.library not in ("numpy", "jax") and width >= _narrowest_strip(space) * 3


def upper_products(space: Space, a: Array) -> Array:
    """aᴴa, right on and above the diagonal. `mirror` completes it, or a sum of several."""
    width = a.shape[-1]
    if not _uses_strips(space, width):
        return inner_products(space, a, a)
    unit = _narrowest_strip(space)
    step = unit * -(-width // (_MOST_STRIPS * unit))
    upper = None
    for start in range(0, width, step):
        rows = slice(start, min(start + step, width))
        strip = inner_products(space, a[..., rows], a[..., start:])
        if upper is None:
            upper = space.zeros((*strip.shape[:-2], width, width), strip.dtype)
        upper[..., rows, start:] = space.cast(strip, upper.dtype)
    return upper


def mirror(space: Space, upper: Array) -> Array:
    if not _uses_strips(space, upper.shape[-1]):
        return upper
    return space.xp.triu(upper) + space.adjoint(space.xp.triu(upper, k=1))


def _decompose(space: Space, routine: Callable[[Array], Any], a: Array) -> tuple[Array, ...]:
    if space.library == "torch" and space.device.type == "mps":  # has no dependable kernels
        return tuple(part.to(space.device) for part in routine(a.cpu()))
    return tuple(routine(a))


def eigh(space: Space, a: Array) -> tuple[Array, Array]:
    """Rising eigenvalues and their vectors. The standard leaves the order open."""
    xp = space.xp
    values, vectors = _decompose(space, xp.linalg.eigh, a)
    if space.library not in ("numpy", "torch", "cupy", "jax"):
        order = xp.argsort(values, axis=-1)
        values = xp.take_along_axis(values, order, axis=-1)
        order = xp.broadcast_to(order[..., None, :], vectors.shape)
        vectors = xp.take_along_axis(vectors, order, axis=-1)
    return values, vectors


def svd(space: Space, a: Array) -> tuple[Array, ...]:
    """The thin SVD."""
    options: dict[str, Any] = {"full_matrices": False}
    if space.library == "torch" and space.device.type == "cuda" and a.ndim == 2:
        options["driver"] = "gesvd"  # the default, Jacobi, stops short of full precision
    return _decompose(space, lambda a: space.xp.linalg.svd(a, **options), a)
