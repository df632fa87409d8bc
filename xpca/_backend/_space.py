"""Where a computation lives: its namespace, device and dtypes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import array_api_compat as compat
import numpy as np

from . import _numpy
from ._machine import ACCELERATOR, CPU, Machine

Array: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class Space:
    """`dtype` is that of results and bulk products; `wide` is the best that the device has."""

    xp: Any
    library: str
    device: Any
    machine: Machine
    dtype: Any
    real: Any
    wide: Any
    wide_real: Any
    eps: float
    wide_eps: float
    largest: float
    smallest: float
    itemsize: int
    is_complex: bool

    @property
    def has_float64(self) -> bool:
        return self.wide_eps < 1e-10

    @property
    def can_widen(self) -> bool:
        return self.wide_eps < self.eps

    @property
    def place(self) -> str:
        return f"{self.library} on {self.device}"

    def holds(self, other: Space) -> bool:
        """Whether arrays of the two spaces can be mixed."""
        return self.library == other.library and bool(self.device == other.device)

    def promote(self, other: Space) -> Space:
        if self.dtype == other.dtype:
            return self
        return self.with_dtype(self.xp.result_type(self.dtype, other.dtype))

    def with_dtype(self, dtype: Any) -> Space:
        return space_of(self.zeros((0,), dtype))

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.xp.zeros(shape, dtype=dtype, device=self.device)

    def ones(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.xp.ones(shape, dtype=dtype, device=self.device)

    def eye(self, n: int, dtype: Any) -> Array:
        return self.xp.eye(n, dtype=dtype, device=self.device)

    def arange(self, n: int) -> Array:
        return self.xp.arange(n, device=self.device)

    def asarray(self, host_values: Any, dtype: Any) -> Array:
        return self.xp.asarray(host_values, dtype=dtype, device=self.device)

    def normal(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> Array:
        """Drawn by NumPy, so that a seed means the same on every back end."""
        draws = self.asarray(rng.standard_normal(shape, dtype=np.float32), self.xp.float32)
        return self.cast(draws, dtype)

    def conj(self, x: Array) -> Array:
        return self.xp.conj(x) if self.is_complex else x

    def adjoint(self, x: Array) -> Array:
        return self.conj(x).mT

    def real_part(self, x: Array) -> Array:
        return self.xp.real(x) if self.is_complex else x

    def abs2(self, x: Array) -> Array:
        return self.real_part(self.conj(x) * x)

    def __reduce__(self) -> tuple[Any, ...]:
        # Modules do not pickle; an empty array says the same.
        return space_of, (self.zeros((0,), self.dtype),)


_spaces: dict[Any, Space] = {}


def space_of(x: Array) -> Space:
    """The space in which the dense array `x` is analysed."""
    if isinstance(x, np.ndarray) or compat.is_torch_array(x):
        key = (x.dtype, x.device)
        if key not in _spaces:
            _spaces[key] = _describe(x)
        return _spaces[key]
    return _describe(x)  # JAX can gain or lose float64 at any time


def _describe(x: Array) -> Space:
    xp: Any = _numpy.namespace if isinstance(x, np.ndarray) else compat.array_namespace(x)
    library = xp.__name__.removeprefix("array_api_compat.").split(".")[0]
    device = compat.device(x)
    has_float64 = _has_float64(xp, library, device)
    is_complex, is_double = _classify(xp, x.dtype)
    single = xp.complex64 if is_complex else xp.float32
    wide = (xp.complex128 if is_complex else xp.float64) if has_float64 else single
    wide_real = xp.float64 if has_float64 else xp.float32
    is_double = is_double and has_float64
    limits: Any = np.finfo(np.float64 if is_double else np.float32)
    return Space(
        xp=xp,
        library=library,
        device=device,
        machine=ACCELERATOR if _is_accelerator(library, device) else CPU,
        dtype=wide if is_double else single,
        real=wide_real if is_double else xp.float32,
        wide=wide,
        wide_real=wide_real,
        eps=float(limits.eps),
        wide_eps=2.0**-52 if has_float64 else 2.0**-23,
        largest=float(limits.max),
        smallest=float(limits.smallest_normal),
        itemsize=(8 if is_double else 4) * (2 if is_complex else 1),
        is_complex=is_complex,
    )


def _classify(xp: Any, dtype: Any) -> tuple[bool, bool]:
    """Whether the dtype is complex, and whether it calls for double precision."""
    name = str(getattr(dtype, "name", dtype)).rpartition(".")[2]
    if name.startswith(("bfloat16", "float8", "float16", "float32")):
        return False, False
    if name.startswith(("float", "int", "uint", "bool")):
        return False, True
    if name.startswith("complex"):
        return True, name not in ("complex32", "complex64")
    raise TypeError(
        f"xpca needs numbers, but the data has dtype {dtype}. Convert it to a floating dtype, "
        "and encode or leave out text and dates."
    )


def _has_float64(xp: Any, library: str, device: Any) -> bool:
    if library in ("numpy", "cupy"):
        return True
    if library == "torch":
        return device.type != "mps"
    return "float64" in xp.__array_namespace_info__().dtypes(device=device)


def _is_accelerator(library: str, device: Any) -> bool:
    if library == "torch":
        return device.type != "cpu"
    return library == "cupy" or getattr(device, "platform", "cpu") != "cpu"
