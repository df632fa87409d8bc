"""The first pass over the data: its count, mean and spread, in a form that merges exactly."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from . import _backend
from ._backend import Array, Space
from ._blocks import Block
from ._linalg import diagonal, nonzero, positive_part, power_of_two_above
from ._sums import Terms, add_up, fold

# What is kept of the centred rows X besides column norms: nothing, XᴴX, or an R with RᴴR = XᴴX.
Form = Literal["diagonal", "scatter", "factor"]

MISSING_ADVICE = (
    'Fill it in, or give xpca.fit missing="drop" to leave out such rows, or missing="ppca".'
)
# A shift is good enough while centring cancels no more than this factor of a sum of squares.
_MOST_CANCELLATION = 16
_MOST_SHIFTS = 4
_FEW_CELLS = 4096


@dataclass(frozen=True)
class Statistics:
    """Arrays are wide, and describe `rows / unit`. Vectors are rows, (..., 1, d)."""

    space: Space
    form: Form
    rows: int  # those with any weight
    weight: Array | int  # (..., 1, 1) if rows are weighted
    mean: Array
    mean_rest: Array  # digits of the mean that `mean` has no room for
    squares: Array
    matrix: Array  # None in the diagonal form
    rounding: Array  # entry (i, j) of the scatter is off by about √(roundingᵢ·roundingⱼ)
    unit: Array | None  # powers of two, where squares would overflow or underflow

    @property
    def n_samples(self) -> int | float:
        """The total weight; for a stack, whose fits may differ in it, the number of rows."""
        if isinstance(self.weight, int) or self.mean.ndim > 2:
            return self.rows
        total = float(self.weight[0, 0])
        return int(total) if total.is_integer() else total


def gather(block: Block, form: Form, wide: bool = False) -> Statistics | None:
    """The statistics of one block, with `wide` products if asked. None if it has no rows."""
    rows = block.count_rows()
    if rows == 0:
        return None
    space, xp = block.space, block.space.xp
    shift, unit, is_range_checked = _first_shift(block, wide), None, False
    for _ in range(_MOST_SHIFTS):
        statistics, raw_squares = _about_shift(block, form, wide, rows, shift, unit)
        is_centred = raw_squares <= _MOST_CANCELLATION * statistics.squares
        is_in_range = _is_in_range(space, raw_squares)
        if xp.all(is_centred & is_in_range):
            break
        if not is_range_checked and not _is_harmless(statistics, raw_squares, is_in_range):
            is_range_checked = True
            block.check_finite(MISSING_ADVICE)
            unit = _choose_unit(block, raw_squares)
            if unit is not None:
                shift = block.typical_row(1 / unit)
                continue
        if xp.all(is_centred):
            break
        shift = space.cast(statistics.mean + statistics.mean_rest, space.dtype)
    return statistics


def _first_shift(block: Block, wide: bool) -> Array | None:
    space = block.space
    has_spare_digits = space.has_float64 and (wide or not space.can_widen)
    is_plain = block.weights is None and not block.is_sparse
    if has_spare_digits and is_plain and block.n_rows * block.stored_per_row <= _FEW_CELLS:
        return space.cast(block.slice(0, 1).dense(), space.dtype)  # a repeat would cost little
    typical = block.typical_row(None)
    return None if block.is_near_zero(typical) else typical


def _is_in_range(space: Space, squares: Array) -> Array:
    return (squares > space.smallest / space.eps**2) & (squares < space.largest * 1e-9)


def _is_harmless(statistics: Statistics, raw_squares: Array, is_in_range: Array) -> bool:
    """Whether the columns out of range are constant ones, and not ones that underflowed."""
    space, xp = statistics.space, statistics.space.xp
    size = xp.abs(statistics.mean)
    is_constant = (raw_squares == 0) & ((size == 0) | _is_in_range(space, (size * space.eps) ** 2))
    return bool(xp.all(is_in_range | is_constant) & xp.all(xp.any(is_in_range, axis=-1)))


def _choose_unit(block: Block, raw_squares: Array) -> Array | None:
    space, xp = block.space, block.space.xp
    peaks = space.cast(block.peaks(), space.wide_real)
    is_ordinary = _is_in_range(space, peaks**2) & _is_in_range(space, (peaks * space.eps) ** 2)
    if xp.all((is_ordinary & xp.isfinite(raw_squares)) | (peaks == 0)):
        return None
    return power_of_two_above(space, peaks)


def _about_shift(
    block: Block, form: Form, wide: bool, rows: int, shift: Array | None, unit: Array | None
) -> tuple[Statistics, Array]:
    """Also returns the sums of squares about the shift, before they are centred."""
    space, xp, machine = block.space, block.space.xp, block.space.machine
    wide = wide or form == "factor"
    dtype = space.wide if wide else space.dtype
    gain = None if unit is None else 1 / unit

    def terms(tile: Block) -> Terms:
        tile = tile.shifted(shift, gain, dtype)
        return tile.sums(), tile.scatter() if form == "scatter" else tile.squares()

    square_rows = block.rows_in(machine.square_product_bytes, min(4 * block.shape[-1], 4096))
    if form == "scatter":
        is_copied = shift is not None or block.dtype != dtype or not block.is_viewed
        tiles = block.tiles(square_rows * (1 if is_copied or machine.is_accelerator else 4))
        sums, second = add_up(space, map(terms, tiles))
    else:
        tile_rows = block.product_rows(machine.elementwise_bytes, 0)
        sums, second = add_up(space, block.map_tiles(terms, tile_rows))
    weight = divisor = block.n_rows
    if block.weights is not None:
        weight = xp.sum(block.weights, axis=-2, keepdims=True)
        divisor = nonzero(space, weight)
    offset = sums / divisor
    matrix, raw_squares = None, second
    if form == "scatter":
        second = _backend.mirror(space, second)
        raw_squares = diagonal(space, second) + 0.0  # a copy, as the matrix changes below
        second -= space.adjoint(sums) * offset
        matrix = second
    squares = positive_part(space, raw_squares - space.abs2(offset) * weight)
    if form == "factor" and xp.all(xp.isfinite(raw_squares)):
        tiles = (tile.shifted(shift, gain, dtype) for tile in block.tiles(square_rows))
        factors = (_triangle(space, tile.root_weighted(tile.dense() - offset)) for tile in tiles)
        matrix = fold(factors, lambda a, b: _stack_factors(space, a, b), pairwise=True)
    origin = xp.zeros_like(offset) if shift is None else space.cast(shift, space.wide)
    mean, mean_rest = _two_sum(origin, offset)
    rounding = raw_squares * (space.wide_eps if wide else space.eps)
    statistics = Statistics(
        space, form, rows, weight, mean, mean_rest, squares, matrix, rounding, unit
    )
    return statistics, raw_squares


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what rounding took from it if `a` is the larger."""
    total = a + b
    return total, b - (total - a)


def _triangle(space: Space, rows: Array) -> Array:
    return rows if rows.shape[-2] <= rows.shape[-1] else space.xp.linalg.qr(rows)[1]


def _stack_factors(space: Space, *factors: Array) -> Array:
    return _triangle(space, space.xp.concat(factors, axis=-2))


def merge(a: Statistics, b: Statistics) -> Statistics:
    """The statistics of the rows of both (Chan, Golub and LeVeque's update)."""
    space = a.space.promote(b.space)
    xp = space.xp
    if a.unit is not None or b.unit is not None:
        unit = nonzero(space, xp.maximum(_needed_unit(a), _needed_unit(b)))
        a, b = _in_unit(a, unit), _in_unit(b, unit)
    if a.rows < b.rows:  # a small step from the larger side rounds least
        a, b = b, a
    weight = a.weight + b.weight
    share = b.weight / (weight if isinstance(weight, int) else nonzero(space, weight))
    step = (b.mean - a.mean) + (b.mean_rest - a.mean_rest)
    mean, mean_rest = _two_sum(a.mean, a.mean_rest + step * share)
    between = step * (a.weight * share) ** 0.5
    squares = a.squares + b.squares + space.abs2(between)
    matrix = None
    if a.form == "scatter":
        matrix = space.adjoint(between) * between
        matrix += b.matrix
        matrix += a.matrix
    elif a.form == "factor":
        matrix = _stack_factors(space, a.matrix, b.matrix, between)
    rounding = xp.hypot(a.rounding + b.rounding, squares * (space.wide_eps / 4))
    rows = a.rows + b.rows
    return Statistics(
        space, a.form, rows, weight, mean, mean_rest, squares, matrix, rounding, a.unit
    )


def _needed_unit(statistics: Statistics) -> Array:
    """The unit, but zero for a column of zeros, which suits any."""
    is_used = (statistics.squares > 0) | (statistics.mean != 0)
    used = statistics.space.cast(is_used, statistics.space.wide_real)
    return used if statistics.unit is None else used * statistics.unit


def _in_unit(statistics: Statistics, unit: Array) -> Statistics:
    ratio = _needed_unit(statistics) / unit
    matrix = statistics.matrix
    if matrix is not None:
        matrix = matrix * ratio * ratio.mT if statistics.form == "scatter" else matrix * ratio
    return replace(
        statistics,
        mean=statistics.mean * ratio,
        mean_rest=statistics.mean_rest * ratio,
        squares=statistics.squares * ratio**2,
        matrix=matrix,
        rounding=statistics.rounding * ratio**2,
        unit=unit,
    )
