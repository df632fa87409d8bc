"""Kinds of input, each seen by the solvers as a set of row blocks."""

from ._base import Reading, Source
from ._open import open_source

__all__ = ["Reading", "Source", "open_source"]
