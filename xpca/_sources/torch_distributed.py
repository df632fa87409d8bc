"""One fit of rows that are spread over the ranks of a torch.distributed group.

The first rank alone runs the solver, so no decision can differ between ranks. Each of its passes
is an order that all ranks carry out on their own rows.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, fields
from functools import partial, reduce
from typing import Any, NoReturn, TypeVar

from .. import _backend
from .._backend import Space
from .._blocks import Block, DenseBlock, Origin
from .._options import Options
from .._statistics import Form, Statistics, merge
from .._sums import fold
from ._base import NoRowsError, Source
from ._ranks import Ranks
from .summarised import SummarisedSource

T = TypeVar("T")


def solve_on_all_ranks(
    group: Any, open_local: Callable[[], Source], solve: Callable[[Source], T], options: Options
) -> T:
    """What `solve` makes of the rows of all ranks. Every rank returns it, or every rank raises."""
    ranks = Ranks(group)
    channel = ranks.channel

    def open_shard() -> list[_Shard]:
        try:
            source = ranks.shard = open_local()
        except NoRowsError:
            return [_Shard(channel.global_rank(channel.rank), options, None)]
        if source.space.library == "torch":
            channel.home = source.space.device
        return [_Shard(channel.global_rank(channel.rank), options, _Facts.of(source))]

    opened = ranks.attempt(open_shard)
    # The guard also selects the device on which CuPy unpickles.
    with nullcontext() if ranks.shard is None else _backend.precise(ranks.shard.space):
        shards = ranks.gather(opened, operator.add)
        facts = ranks.conclude(lambda: _combine(ranks.unless_failed(shards)))
        if facts.space.library == "torch":
            channel.prefer(facts.space.device.type)
        with _backend.precise(facts.space):
            result: T = ranks.conclude(lambda: solve(_GroupSource(ranks, facts)))
    return result


def raise_on_all_ranks(group: Any, error: Exception) -> NoReturn:
    """For a rank that cannot reach `solve_on_all_ranks`, where the others are waiting."""

    def fail(*arguments: Any) -> NoReturn:
        raise error

    solve_on_all_ranks(group, fail, fail, Options())
    raise AssertionError("A failure on one rank is raised on all.")


@dataclass(frozen=True)
class _Facts:
    """The attributes of a `Source` that a solver reads."""

    space: Space
    n_features: int
    n_rows: int | None
    leading: tuple[int, ...]
    feature_names: tuple[str, ...] | None
    is_replayable: bool
    stored_share: float | None
    read_rate: float

    @classmethod
    def of(cls, source: Source) -> _Facts:
        return cls(**{field.name: getattr(source, field.name) for field in fields(cls)})


@dataclass(frozen=True)
class _Shard:
    rank: int  # the global one, by which users know a process
    options: Options
    facts: _Facts | None  # None for a stream with no batch


def _combine(shards: list[_Shard]) -> _Facts:
    """The facts of all rows together, if the ranks agree."""
    for name in _shown(shards[0].options):
        values = {shard.rank: _shown(shard.options)[name] for shard in shards}
        _check_same(values, name, "Pass the same arguments on every rank.")
    opened = {shard.rank: shard.facts for shard in shards if shard.facts is not None}
    if not opened:
        raise ValueError("The data is empty: no rank has any rows.")
    advice = "Give every rank the same columns, in the same order."
    _check_same({rank: f.n_features for rank, f in opened.items()}, "number of features", advice)
    _check_same({rank: f.leading for rank, f in opened.items()}, "stack of fits", advice)
    # The dtype and library of a shard without rows are often just defaults.
    filled = {rank: f for rank, f in opened.items() if f.n_rows != 0} or opened
    named = {rank: f.feature_names for rank, f in filled.items() if f.feature_names}
    for column, names in enumerate(zip(*named.values(), strict=True)):
        _check_same(dict(zip(named, names, strict=True)), f"name of column {column}", advice)
    _check_same(
        {rank: _kind(f.space) for rank, f in filled.items()},
        "library and device",
        "Move every shard to one library and one type of device.",
    )
    parts = list(filled.values())
    shares = [part.stored_share for part in parts if part.stored_share is not None]
    return _Facts(
        space=reduce(Space.promote, (part.space for part in parts)),
        n_features=parts[0].n_features,
        n_rows=reduce(_add_rows, (part.n_rows for part in parts)),
        leading=parts[0].leading,
        feature_names=next(iter(named.values()), None),
        is_replayable=all(part.is_replayable for part in parts),
        stored_share=sum(shares) / len(shares) if len(shares) == len(parts) else None,
        read_rate=min(part.read_rate for part in parts),
    )


def _shown(options: Options) -> dict[str, Any]:
    """The options under the names that `fit` gives them."""
    values = dict(vars(options))
    choices = [values.pop(name) for name in ("count", "fraction", "rule")]
    return {"n_components": str(next(filter(None, choices), None)), **values}


def _kind(space: Space) -> str:
    return f"torch on {space.device.type}" if space.library == "torch" else space.library


def _check_same(values: dict[int, Any], subject: str, advice: str) -> None:
    (first, expected), *others = values.items()
    for rank, value in others:
        if value != expected:
            raise ValueError(
                f"The ranks differ in {subject}: rank {first} has {expected}, but rank {rank} has "
                f"{value}. {advice}"
            )


def _add_rows(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a + b


class _GroupSource(Source):
    """The rows of all ranks, as the first rank sees them."""

    def __init__(self, ranks: Ranks, facts: _Facts) -> None:
        self._ranks = ranks
        vars(self).update(vars(facts))

    def _pass(self, call: Callable[[Source], T | None], merge: Callable[[T, T], T]) -> T | None:
        work = partial(_on_shard, self.space, call)
        total, self.n_rows = self._ranks.order(work, partial(_merge_counted, merge))
        return total

    def reduce(
        self, function: Callable[[Block], T | None], merge: Callable[[T, T], T], pairwise: bool
    ) -> T | None:
        return self._pass(operator.methodcaller("reduce", function, merge, pairwise), merge)

    def summarise(self, form: Form, wide: bool) -> Statistics | None:
        return self._pass(operator.methodcaller("summarise", form, wide), merge)

    def head(self) -> Block | None:
        # All ranks advance together, as their streams may hold collectives of their own.
        has_heads = self._ranks.order(_has_head, operator.add)
        if not any(has_heads) or None in has_heads:
            return None
        if has_heads[0]:
            return self._ranks.shard.head()
        # Rows stay on their rank. With none to judge by, the solver takes the safe route.
        no_rows = self.space.zeros((0, self.n_features), self.space.dtype)
        return DenseBlock(self.space, no_rows, None, Origin())


def _has_head(source: Source | None) -> list[bool | None]:
    """None for Moments, which rule out every route that needs rows."""
    if isinstance(source, SummarisedSource):
        return [None]
    return [source is not None and source.head() is not None]


def _on_shard(
    space: Space, call: Callable[[Source], T | None], source: Source | None
) -> tuple[T | None, int | None]:
    if source is None or source.n_rows == 0:
        return None, 0
    is_ready = source.space.dtype == space.dtype or isinstance(source, SummarisedSource)
    return call(source if is_ready else _Promoted(source, space)), source.n_rows


def _merge_counted(
    merge: Callable[[T, T], T], a: tuple[T | None, int | None], b: tuple[T | None, int | None]
) -> tuple[T | None, int | None]:
    return fold((a[0], b[0]), merge, pairwise=False), _add_rows(a[1], b[1])


class _Promoted(Source):
    """A shard that is worked on in the wider dtype of another rank."""

    def __init__(self, source: Source, space: Space) -> None:
        self._source, self.space = source, source.space.promote(space)

    def reduce(
        self, function: Callable[[Block], T | None], merge: Callable[[T, T], T], pairwise: bool
    ) -> T | None:
        return self._source.reduce(partial(_in_space, self.space, function), merge, pairwise)


def _in_space(space: Space, function: Callable[[Block], T], block: Block) -> T:
    block = copy.copy(block)
    block.space = block.space.promote(space)
    return function(block)
