"""One formula of a row number, from expressions with one signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from caspar.ir.scalar.walk import postorder
from caspar.model.axis import Axis, AxisKind
from caspar.model.duplicates import same_bits
from caspar.model.expr import Constant, Expr, Formula
from caspar.model.reductions import reduce
from caspar.model.rolling.bundles import Homes

Members: TypeAlias = tuple[Any, ...]


class Places(NamedTuple):
    """first + stride · table[row], or first + stride · row where there is no table."""

    first: int
    stride: int
    table: np.ndarray | None

    @classmethod
    def of(cls, places: Sequence[int]) -> Places:
        steps = np.diff(places)
        if (steps == steps[0]).all():
            return cls(places[0], int(steps[0]), None)
        first, stride = min(places), int(np.gcd.reduce(steps))  # the stride shows where blocks of a flat vector begin
        table = (np.array(places) - first) // stride
        return cls(first, stride, table.astype(np.int32) if table.max() < 2**31 else table)


class Template:
    """Formulas over `count` rows. Those from one template share whatever their members shared, row by row."""

    def __init__(self, count: int, homes: Homes) -> None:
        self.row, self._homes = Formula("row", (), Axis(count, AxisKind.ROWS), ()), homes
        #: The number of the member that a row stands for.
        self.member: Expr = self.row
        self.formulas: dict[Members, Expr] = {}
        self._tables: dict[tuple[Any, ...], Expr] = {}

    def of(self, members: Members, most: int) -> Expr | None:
        """The formula whose row k is members[k], unless it needs more than `most` operations."""
        below: dict[Members, list[Members]] = {}

        def arguments(alike: Members) -> list[Members]:
            if alike in self.formulas or len(below) > most:
                return []
            if alike[0] is alike[-1] and len(set(alike)) == 1:
                self.formulas[alike] = alike[0]
                return []
            below[alike] = args = list(zip(*[e.args for e in alike]))
            return args

        order = postorder([members], arguments)
        if len(below) > most:
            return None
        for alike in order:
            if (args := below.get(alike)) is not None:
                self.formulas[alike] = self._merged(alike, [self.formulas[arg] for arg in args])
        formula = self.formulas[members]
        # Members that use the rows of their own vmaps in different ways leave a row unbound.
        return formula if {*formula.free} <= {self.row, *members[0].free} else None

    def over(self, formula: Expr) -> Expr:
        return Formula("map", [formula], self.row, (self.row.attr, *formula.axes))

    def _merged(self, alike: Members, args: list[Expr]) -> Expr:
        e = alike[0]
        if e.op == "number":
            return e if isinstance(e.attr, bool) else self._data(np.array([x.attr for x in alike]), e)
        if isinstance(e, Constant):
            return e if all(same_bits(x.value, e.value) for x in alike) else self._data(_values(alike), e)
        if e.op == "array":
            bundle, first = self._shifted(self._homes[e][0], 0, [self._homes[x][1] for x in alike])
            return Formula("view", [bundle], ((None, first, 0), *((k, 0, 1) for k in range(e.ndim))), e.axes)
        if e.op == "view":
            return self._view(alike, args[0])
        if e.op == "row":
            return Formula("row", (), e.attr, ())
        if e.op == "map":
            return Formula("map", args, self.formulas.get(tuple(x.attr for x in alike), e.attr), e.axes)
        if e.op == "reduce" and not e.attr[2]:  # in a row, a longer sum is unrolled
            return Formula(e.op, args, reduce(args[0], *e.attr[:2]).attr, e.axes)
        return Formula(e.op, args, e.attr, e.axes)

    def _view(self, alike: Members, array: Expr) -> Expr:
        mapping = list(alike[0].attr)
        for axis, along in enumerate(zip(*[e.attr for e in alike])):
            if len(set(along)) > 1:
                array, first = self._shifted(array, axis, [start for _, start, _ in along])
                mapping[axis] = (along[0][0], first, along[0][2])
        return Formula("view", [array], tuple(mapping), alike[0].axes)

    def _shifted(self, array: Expr, axis: int, starts: Sequence[int]) -> tuple[Expr, int]:
        """An array and one start in it, which stand for each row's own start."""
        first, stride, table = Places.of(starts)
        number = self.member if table is None else self._lookup(table, ())
        return Formula("shift", [array, number], (axis, stride), array.axes), first

    def _data(self, values: np.ndarray, first: Expr) -> Expr:
        return first if same_bits(values[1:], values[:-1]) else self._lookup(values, first.axes)

    def _lookup(self, table: np.ndarray, axes: tuple[Axis, ...]) -> Expr:
        key = (table.dtype, axes, table.tobytes())
        if key not in self._tables:
            self._tables[key] = Formula("take", [Constant(table), self.member], (None,), axes)
        return self._tables[key]


def _values(constants: Members) -> np.ndarray:
    return np.array([x.value for x in constants])
