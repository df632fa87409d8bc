"""Blocks of rows in memory, dense or sparse, behind one interface."""

from ._base import Block, Origin
from ._dense import DenseBlock
from ._open import check_axes, open_block, open_weights
from ._sparse import SparseBlock

__all__ = [
    "Block",
    "DenseBlock",
    "Origin",
    "SparseBlock",
    "check_axes",
    "open_block",
    "open_weights",
]
