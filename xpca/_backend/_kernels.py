"""Sums and products whose best form differs between back ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from . import _onednn
from ._space import Array, Space

# A running float32 sum drifts in proportion to its length when values repeat, so long sums are
# cut into chains of these lengths. OpenBLAS does that inside a product; MKL and cuBLAS may not.
_SUM_CHAIN = 256
_PRODUCT_CHAIN = 1024
_LEAST_STRIP_WIDTH = 32
_MOST_STRIPS = 6
_LONG_ROW = 4096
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


def _is_packed(a: Array) -> bool:
    """Whether `a` is a NumPy matrix whose rows can be laid end to end without a copy."""
    return isinstance(a, np.ndarray) and a.ndim == 2 and a.flags.c_contiguous


def _column_totals(space: Space, total: Callable[[Array], Array], a: Array) -> Array:
    """`_in_chains` for NumPy. Chains side by side make one long row, and so one call of BLAS."""
    rest = a.shape[-2] % _SUM_CHAIN
    if a.shape[-2] < 2 * _SUM_CHAIN or not _is_packed(a):
        return _in_chains(space, total, _SUM_CHAIN, a)
    parts = total(a[rest:].reshape(_SUM_CHAIN, -1)).reshape(-1, a.shape[1])
    result = parts.sum(axis=0, keepdims=True, dtype=np.promote_types(parts.dtype, "f8"))
    return result + total(a[:rest]) if rest else result


def column_sums(space: Space, a: Array) -> Array:
    """(..., r, d) to (..., 1, d)."""
    if space.library == "numpy":  # whose `sum` over rows is several times slower
        return _column_totals(space, lambda a: space.ones((1, a.shape[-2]), a.dtype) @ a, a)
    total = partial(space.xp.sum, axis=-2, keepdims=True)
    # torch sums in a cascade by itself.
    return total(a) if space.library == "torch" else _in_chains(space, total, _SUM_CHAIN // 4, a)


def column_squares(space: Space, a: Array) -> Array:
    """Squared column norms: (..., r, d) to (..., 1, d)."""
    if space.library != "numpy" or space.is_complex:
        return column_sums(space, space.abs2(a))
    return _column_totals(space, lambda a: np.einsum("...ij,...ij->...j", a, a)[..., None, :], a)


def subtract_row(a: Array, row: Array) -> Array:
    """a − row. NumPy broadcasts a short row slowly, so it gets many laid end to end."""
    if not _is_packed(a) or len(a) % _SUM_CHAIN or a.shape[1] >= _LONG_ROW or row.ndim > 2:
        return a - row
    copies = min(_SUM_CHAIN, 1 << (_LONG_ROW // a.shape[1]).bit_length())
    return (a.reshape(-1, copies * a.shape[1]) - np.tile(row, copies)).reshape(a.shape)


def join_rows(space: Space, parts: Iterator[Array], n_rows: int) -> Array:
    """`concat` along the rows. Where arrays can be filled in, only one part is held at a time."""
    if space.library not in ("numpy", "torch", "cupy"):
        return space.xp.concat(list(parts), axis=-2)
    whole, start = None, 0
    for part in parts:
        if start == 0 and (part.shape[-2] == n_rows or getattr(part, "requires_grad", False)):
            rest = list(parts)  # each assignment's gradient would be as large as the whole
            return space.xp.concat([part, *rest], axis=-2) if rest else part
        if whole is None:
            shape = (*part.shape[:-2], n_rows, part.shape[-1])
            whole = space.xp.empty(shape, dtype=part.dtype, device=space.device)
        whole[..., start : start + part.shape[-2], :] = part
        start += part.shape[-2]
    return whole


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


def pad_to_quick_width(space: Space, vectors: Array) -> Array:
    """`vectors` (..., d, w), then as many zero ones as `quick_width` asks for."""
    padding = quick_width(space, vectors.shape[-1]) - vectors.shape[-1]
    if not padding:
        return vectors
    zeros = space.zeros((*vectors.shape[:-1], padding), vectors.dtype)
    return space.xp.concat([vectors, zeros], axis=-1)


def _narrowest_strip(space: Space) -> int:
    return _LEAST_STRIP_WIDTH * (4 if space.machine.is_accelerator else 1)


def _uses_strips(space: Space, width: int) -> bool:
    # NumPy sends aᵀa to syrk, which already does half the work. JAX cannot fill in an array.
    return space.library not in ("numpy", "jax") and width >= _narrowest_strip(space) * 3


def _strip_width(space: Space, width: int) -> int:
    unit = _narrowest_strip(space)
    return unit * -(-width // (_MOST_STRIPS * unit))


def upper_flops(space: Space, width: int) -> int:
    """What `upper_products` spends on each entry of its argument."""
    if _uses_strips(space, width):
        return width + _strip_width(space, width)  # the blocks on the diagonal are formed whole
    return width if space.library == "numpy" else 2 * width


def upper_products(space: Space, a: Array) -> Array:
    """aᴴa, right on and above the diagonal. `mirror` completes it, or a sum of several."""
    width = a.shape[-1]
    if not _uses_strips(space, width):
        return inner_products(space, a, a)
    step = _strip_width(space, width)
    if _onednn.is_faster(space, a):
        return _onednn.upper_products(a, step, _PRODUCT_CHAIN)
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
