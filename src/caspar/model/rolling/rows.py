"""One row of an array, as a formula of that row of some constants. The operation "rows" stands for such a row.

That formula does not show how many rows there are, so arrays of differing lengths can share it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from caspar.ir.scalar.walk import postorder
from caspar.model.axis import Axis
from caspar.model.expr import Constant, Expr, Formula
from caspar.model.reductions import reduce
from caspar.model.rolling.bundles import FEWEST
from caspar.model.traversal import replace

#: With fewer lengths, each has a loop of its own.
FEWEST_LENGTHS = 4


class Selection:
    """For each row, its place along an axis. Equal ways to another axis give one object."""

    def __init__(self, places: np.ndarray) -> None:
        self.places, self._mapped = places, dict[Hashable, Selection]()

    def mapped(self, way: Hashable, places: Callable[[np.ndarray], np.ndarray]) -> Selection:
        if way not in self._mapped:
            self._mapped[way] = Selection(places(self.places))
        return self._mapped[way]

    def moved(self, start: int, step: int = 1) -> Selection:
        return self if (start, step) == (0, 1) else self.mapped((start, step), lambda places: start + step * places)


class Rows(NamedTuple):
    """Some rows of a constant; or with none, their own places, which are below a `limit`."""

    constant: Constant | None
    axis: int
    selection: Selection
    narrow: bool
    limit: int | None

    @property
    def integer(self) -> bool:
        return self.constant is None or self.constant.integer

    def values(self) -> np.ndarray:
        places = self.selection.places
        return places if self.constant is None else np.moveaxis(self.constant.value, self.axis, 0)[places]


class LikeRows(NamedTuple):
    """Some rows along an axis of an array, and the formula of any one of them."""

    array: Expr
    axis: int
    numbers: np.ndarray
    row: Expr

    def entries(self) -> Expr:
        return self.array[(slice(None),) * self.axis + (self.numbers,)]


Item: TypeAlias = tuple[Expr, int, Selection]
#: The rows that are needed, and the function of them.
Rule: TypeAlias = tuple[list[Item], Callable[..., Expr]]


class _SeveralParts(Exception):
    """The rows come from several parts of a concatenation. The argument has the part of each."""


class _Cuts(dict[Expr, np.ndarray | None]):
    """Where the parts of each concatenation start. Many of one length are not cut, as other loops suit them better."""

    def __missing__(self, e: Expr) -> np.ndarray | None:
        cut = len(e.args) < FEWEST or is_ragged(e.args)
        return self.setdefault(e, np.cumsum([0, *(x.shape[e.attr] for x in e.args)]) if cut else None)


def is_ragged(arrays: Sequence[Expr | np.ndarray]) -> bool:
    return len(arrays) >= FEWEST and len({x.shape for x in arrays}) >= FEWEST_LENGTHS


def by_rows(e: Expr) -> Iterator[LikeRows]:
    """All rows along its longest axis, in groups that each have one formula."""
    axis, cuts = int(np.argmax(e.shape)), _Cuts()
    pending = [np.arange(e.shape[axis], dtype=np.int32)] if e.size else []
    while pending:
        numbers = pending.pop()
        try:
            yield LikeRows(e, axis, numbers, _row((e, axis, Selection(numbers)), cuts))
        except _SeveralParts as split:
            order = np.argsort(parts := split.args[0], kind="stable")
            pending += np.split(numbers[order], np.flatnonzero(np.diff(parts[order])) + 1)[::-1]


def _row(root: Item, cuts: _Cuts) -> Expr:
    rules, rows = dict[Item, Rule](), dict[Item, Expr]()
    for item in postorder([root], lambda item: rules.setdefault(item, _rule(*item, cuts))[0]):
        needs, build = rules[item]
        rows[item] = build(*(rows[x] for x in needs))
    return rows[root]


def _rule(e: Expr, axis: int, at: Selection, cuts: _Cuts) -> Rule:
    axes = (*e.axes[:axis], *e.axes[axis + 1 :])
    if isinstance(e, Constant):
        return [], lambda: Formula("rows", (), Rows(e, axis, at, e.narrow, e.limit), axes)
    if None in e.shape or any(None in x.shape for x in e.args):
        return _gathered(e, axis, at)
    if e.op == "apply":
        return _broadcast(e.args, e.shape, axis, at, lambda args: Formula(e.op, args, e.attr, axes))
    if e.op == "take" and axis < (rank := e.ndim - e.args[0].ndim + len(e.args) - 1):
        array, table, *more = e.args
        if isinstance(table, Constant) and table.limit and rank == 1 and not more:
            return [(array, 0, at.mapped(id(table), lambda places: table.value[places]))], lambda x: x
        return _broadcast(e.args[1:], e.shape[:rank], axis, at, lambda own: Formula(e.op, [array, *own], e.attr, axes))
    if e.op == "concatenate" and axis != e.attr:
        return [(x, axis, at) for x in e.args], lambda *args: Formula(e.op, args, e.attr - (e.attr > axis), axes)
    if e.op == "concatenate" and (starts := cuts[e]) is not None:
        parts = np.searchsorted(starts, at.places, "right") - 1
        if (parts != (k := parts[0])).any():
            raise _SeveralParts(parts)
        return [(e.args[k], axis, at.moved(-int(starts[k])))], lambda x: x
    if e.op == "reduce":
        over, op, unrolled = e.attr
        inner = [k for k in range(e.args[0].ndim) if k not in over][axis]
        return [(e.args[0], inner, at)], lambda x: reduce(x, tuple(k - (k > inner) for k in over), op, in_row=unrolled)
    if e.op == "reshape" and not axis and e.shape[:1] == e.args[0].shape[:1]:
        return [(e.args[0], 0, at)], lambda x: Formula(e.op, [x], None, axes)
    if e.op == "map" and not axis:
        inside = postorder(e.args, lambda x: [arg for arg in x.args if any(row is e.attr for row in arg.free)])
        takes = [x for x in inside if x.op == "take" and x.args[1] is e.attr and len(x.args) == 2]
        return [(x.args[0], 0, at) for x in takes], lambda *rows: replace(e.args, dict(zip(takes, rows)))[0]
    if e.op == "view" and len(along := [k for k, (outer, _, _) in enumerate(e.attr) if outer == axis]) == 1:
        others = (x for k, x in enumerate(e.attr) if k != along[0])
        mapping = tuple((k if k is None else k - (k > axis), start, step) for k, start, step in others)
        return [(e.args[0], along[0], at.moved(*e.attr[along[0]][1:]))], lambda x: _view(x, mapping, axes)
    return _gathered(e, axis, at)


def _gathered(e: Expr, axis: int, at: Selection) -> Rule:
    """This suits an array that all members share."""
    whole = e.transpose([axis, *(k for k in range(e.ndim) if k != axis)]) if axis else e
    index = Formula("rows", (), Rows(None, 0, at, False, e.shape[axis]), ())
    return [], lambda: Formula("take", [whole, index], (None,), whole.axes[1:])


def _view(x: Expr, mapping: tuple[tuple[int | None, int, int], ...], axes: tuple[Axis, ...]) -> Expr:
    whole = x.shape == tuple(axis.length for axis in axes) and all(m == (k, 0, 1) for k, m in enumerate(mapping))
    return x if whole else Formula("view", [x], mapping, axes)


def _broadcast(
    args: Sequence[Expr], shape: Sequence[int], axis: int, at: Selection, build: Callable[[list[Expr]], Expr]
) -> Rule:
    own = {x: k for x in args if (k := axis - len(shape) + x.ndim) >= 0}
    along = [x for x, k in own.items() if x.shape[k] == shape[axis]]
    first = {x: x[(slice(None),) * k + (0,)] for x, k in own.items() if x.shape[k] != shape[axis]}

    def built(*rows: Expr) -> Expr:
        new = first | dict(zip(along, rows))
        return build([new.get(x, x) for x in args])

    return [(x, own[x], at) for x in along], built
