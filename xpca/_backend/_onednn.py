"""aᵀa for torch on AMD processors, where its `matmul` (MKL) leaves AVX-512 unused.

A convolution with a 1×1 kernel is the same product, and goes to oneDNN, which does use it.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path

from ._space import Array, Space


@cache
def _is_mkl_slow() -> bool:
    import torch

    info = Path("/proc/cpuinfo")
    is_amd = info.exists() and "AuthenticAMD" in info.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_faster(space: Space, a: Array) -> bool:
    if space.library != "torch" or space.machine.is_accelerator or a.dtype != space.xp.float32:
        return False
    # Each new shape is compiled, which a small product would not repay.
    return a.ndim == 2 and a.shape[0] >= 1024 and a.shape[1] >= 384 and _is_mkl_slow()


def upper_products(a: Array, strip_width: int, chain: int) -> Array:
    """Right on and above the diagonal. Each running sum has at most `chain` terms."""
    import torch

    upper = a.new_zeros(a.shape[1], a.shape[1])
    for rows in a.split(chain):
        columns = rows.T.contiguous()
        for start in range(0, len(columns), strip_width):
            strip = slice(start, start + strip_width)
            image = columns[None, None, start:].permute(0, 3, 1, 2)
            products = torch.nn.functional.conv2d(image, columns[strip, :, None, None])
            upper[start:, strip] += products[0, :, 0].T
    return upper.T
