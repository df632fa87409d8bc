"""Full precision on the right device while xpca computes; the user's settings at other times."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np

from ._space import Space


class _Active(threading.local):
    guard: precise | None = None


_active = _Active()


class precise:
    """Turns off autocast and TF32, selects the device and makes CuPy's linalg raise."""

    def __init__(self, space: Space) -> None:
        self._space = space

    def __enter__(self) -> None:
        self._outer = _active.guard
        self._hold()

    def __exit__(self, *error: object) -> None:
        self._release()

    def _hold(self) -> None:
        self._settings = _settings(self._space)
        self._settings.__enter__()
        _active.guard = self

    def _release(self) -> None:
        _active.guard = self._outer
        self._settings.__exit__(None, None, None)


@contextmanager
def user_settings() -> Iterator[None]:
    """Lifts every guard, for the user's own code: a generator may run a model under autocast."""
    lifted = []
    while (guard := _active.guard) is not None:
        guard._release()
        lifted.append(guard)
    try:
        yield
    finally:
        for guard in reversed(lifted):
            guard._hold()


def _settings(space: Space) -> AbstractContextManager[Any]:
    if space.library == "torch":
        return _torch_settings(space.device.type)
    if space.library == "cupy":
        return _cupy_settings(space.device)
    if space.library == "jax":
        import jax

        return jax.default_matmul_precision("highest")
    # Overflow is found in the results and mended, so NumPy need not report it.
    return np.errstate(all="ignore")


@contextmanager
def _torch_settings(device_type: str) -> Iterator[None]:
    import torch

    with ExitStack() as stack:
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.is_inference_mode_enabled():
            # A model made of inference tensors could never be used in training.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        backend = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
        stack.enter_context(_ieee_products(backend.matmul))
        if device_type == "cpu":  # where some products are convolutions
            stack.enter_context(_ieee_products(backend.conv))
        yield


_lock = threading.Lock()
_holders: dict[int, tuple[int, str]] = {}


@contextmanager
def _ieee_products(matmul: Any) -> Iterator[None]:
    """torch's switch is shared by all threads, so the last one out restores it."""
    key = id(matmul)
    with _lock:
        # Unlike `allow_tf32`, this can be read whichever interface the user set it through.
        count, before = _holders.get(key, (0, matmul.fp32_precision))
        _holders[key] = count + 1, before
        lowered = before not in ("none", "ieee")
        if lowered:
            matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _lock:
            count, before = _holders.pop(key)
            if count > 1:
                _holders[key] = count - 1, before
            elif lowered:
                matmul.fp32_precision = "none"  # if the value was inherited, it stays so
                if matmul.fp32_precision != before:
                    matmul.fp32_precision = before


@contextmanager
def _cupy_settings(device: Any) -> Iterator[None]:
    import cupy
    import cupyx
    from cupy._core import _routines_linalg as products

    # CUPY_TF32=1 sets these compute types; CuPy has no public switch for them.
    before = {dtype: products.get_compute_type(dtype) for dtype in (cupy.float32, cupy.complex64)}
    lowered = {dtype: kind for dtype, kind in before.items() if kind == products.COMPUTE_TYPE_TF32}
    with cupy.cuda.Device(device.id), cupyx.errstate(linalg="raise"):
        try:
            for dtype in lowered:
                products.set_compute_type(dtype, products.COMPUTE_TYPE_DEFAULT)
            yield
        finally:
            for dtype, kind in lowered.items():
                products.set_compute_type(dtype, kind)
