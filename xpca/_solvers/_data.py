"""The data as analysed: centred, scaled and weighted, without ever being formed."""

from __future__ import annotations

from functools import cached_property, partial

from .. import _backend
from .._accuracy import is_null
from .._backend import Array
from .._linalg import nonzero, positive_part, row_sum
from .._options import Options
from .._statistics import Statistics
from ._passes import Centring, Passes, leftover, products

# While the mean's sum of squares is within this factor of the centred data's, it is subtracted
# from X·v and not from X. That is still before anything is squared, and saves a copy of each tile.
_MILD_OFFSET = 16


class Data:
    """X = √weights · (rows / unit − mean) · multiplier, whose singular values times `size` are
    those of the user's data. As an operator, this is XᴴX."""

    def __init__(self, passes: Passes, statistics: Statistics, options: Options) -> None:
        self._passes = passes
        self.statistics = statistics
        self.is_centred = bool(options.center)
        space = self.space = statistics.space
        xp = space.xp
        self.product_eps = space.eps
        self.rows, self.dimension = statistics.rows, statistics.mean.shape[-1]
        self.dof = statistics.weight - options.ddof
        self.multiplier = self.scale = self.size = None
        unit, squares = statistics.unit, statistics.squares
        if not self.is_centred:
            squares = squares + space.abs2(statistics.mean) * statistics.weight
        if options.scale:
            self._standardise()
        elif unit is not None:
            used = unit * space.cast(squares > 0, unit.dtype)
            self.size = nonzero(space, xp.max(used, axis=-1, keepdims=True))
            self.multiplier = used / self.size
        self.diagonal = squares if self.multiplier is None else squares * self.multiplier**2
        self.trace = row_sum(space, self.diagonal)

    def _standardise(self) -> None:
        space, xp, statistics = self.space, self.space.xp, self.statistics
        deviation = xp.sqrt(statistics.squares / self.dof)
        is_constant = is_null(space, deviation, xp.abs(statistics.mean))
        ones = xp.ones_like(deviation)
        unit = ones if statistics.unit is None else statistics.unit
        self.scale = xp.where(is_constant, ones, deviation * unit)
        for_constant = xp.zeros_like(unit) if self.is_centred else unit
        self.multiplier = xp.where(is_constant, for_constant, 1 / nonzero(space, deviation))

    @property
    def mean(self) -> Array:
        """What is subtracted, in the user's units."""
        mean, unit = self.statistics.mean, self.statistics.unit
        if not self.is_centred:
            return self.space.xp.zeros_like(mean)
        return mean if unit is None else mean * unit

    def trim(self, values: Array) -> Array:
        """Falling eigenvalues, with zeros where too few rows or varying columns force them."""
        space, xp, known = self.space, self.space.xp, values.shape[-1]
        values = positive_part(space, values)
        if known <= self.rows - self.is_centred and xp.all(self.diagonal > 0):
            return values
        varying = xp.count_nonzero(self.diagonal, axis=-1)[..., None]
        index = space.arange(known)
        is_possible = (index < varying) & (index < self.rows - self.is_centred)
        return values * space.cast(is_possible, values.dtype)

    def scatter(self) -> tuple[Array, Array]:
        """XᴴX and the size of its rounding errors, after a pass in that form."""
        statistics, multiplier = self.statistics, self.multiplier
        matrix, rounding = statistics.matrix, statistics.rounding
        if not self.is_centred:
            matrix = matrix + self.space.adjoint(statistics.mean) * (
                statistics.mean * statistics.weight
            )
        if multiplier is None:
            return matrix, rounding
        return matrix * multiplier * multiplier.mT, rounding * multiplier**2

    def factor(self) -> Array:
        """An R with RᴴR = XᴴX, after a pass in that form."""
        statistics = self.statistics
        factor = statistics.matrix
        if not self.is_centred:
            factor = self.space.xp.concat(
                [statistics.mean * statistics.weight**0.5, factor], axis=-2
            )
        return factor if self.multiplier is None else factor * self.multiplier

    @cached_property
    def centring(self) -> Centring:
        """Subtracts from each tile all of the mean that its dtype can hold."""
        space, statistics = self.space, self.statistics
        gain = None if statistics.unit is None else 1 / statistics.unit
        if not self.is_centred:
            return Centring(gain, None, space.xp.zeros_like(statistics.mean))
        shift = space.cast(statistics.mean, space.dtype)
        return Centring(gain, shift, (statistics.mean - shift) + statistics.mean_rest)

    @cached_property
    def _offset(self) -> Array:
        mean = (
            self.statistics.mean
            if self.multiplier is None
            else self.statistics.mean * self.multiplier
        )
        return row_sum(self.space, self.space.abs2(mean)) * self.statistics.weight

    @cached_property
    def has_mild_offset(self) -> bool:
        return self.is_centred and bool(
            self.space.xp.all(self._offset <= _MILD_OFFSET * self.trace)
        )

    @property
    def uncentred_squares(self) -> Array | float:
        """What `apply` multiplies along with the centred data, which adds to its rounding."""
        return self._offset if self.has_mild_offset else 0.0

    def apply(self, vectors: Array) -> Array:
        """XᴴX·vectors, in one pass."""
        centring = self.centring
        if self.has_mild_offset:
            centring = Centring(centring.gain, None, self.statistics.mean)
        (images,) = self._products(centring, vectors, wants_images=True, wants_gram=False)
        return self._multiplied(images)

    def measure(self, basis: Array, wants_images: bool) -> tuple[Array, Array | None]:
        """With Y = X·basis: YᴴY, and XᴴY if wanted, in one pass."""
        gram, *images = self._products(self.centring, basis, wants_images, wants_gram=True)
        return _backend.mirror(self.space, gram), self._multiplied(images[0]) if images else None

    def leftover(self, axes: Array) -> Array:
        """‖X − X·axes·axesᴴ‖², in one pass."""
        axes = self.space.cast(axes, self.space.wide)
        (total,) = self._passes.add_up(partial(leftover, self.centring, self.multiplier, axes))
        return positive_part(self.space, total)

    def _products(
        self, centring: Centring, vectors: Array, wants_images: bool, wants_gram: bool
    ) -> tuple[Array, ...]:
        narrow = self.space.cast(self._multiplied(vectors), self.space.dtype)
        return self._passes.add_up(partial(products, centring, narrow, wants_images, wants_gram))

    def _multiplied(self, vectors: Array) -> Array:
        return vectors if self.multiplier is None else vectors * self.multiplier.mT
