"""Matrix products among the rules: out[b, i, j] += scale · Σₖ left[b, i, k] · right[b, k, j].

Each letter stands for any number of loops, and j also for the entries that a template has written out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from caspar.compiler.codegen.rows import (
    Rows,
    by_stride,
    count,
    dependence,
    each_row,
    fixed_count,
    one_to_one,
    placing_loops,
    position,
    rows_at,
)
from caspar.ir.program.language import Buffer, Local, serial, tentatively, when
from caspar.ir.program.matrices import Matrix
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import linear
from caspar.ir.scalar.node import F64, ONE, Node, Type, const, finite, maximum, minimum, select, total
from caspar.ir.scalar.terms import Product, distributed, products
from caspar.ir.stages import Loop, Rule, row_count
from caspar.linalg.dense.products import gemm, gemm_batch

#: A product needs so many rows, columns and terms in a sum, and so many multiplications in all.
LEAST_ROWS, LEAST_COLUMNS, LEAST_TERMS, LEAST_WORK = 4, 4, 4, 100_000
Loops = tuple[Loop, ...]
Terms = list[tuple[Node, Product]]


@dataclass
class Entry:
    """One of a template's entries. `term` is the whole product as it was written."""

    index: Node
    right: Node
    scale: Node
    term: Product


@dataclass
class Contraction:
    batch: Loops
    rows: Loops
    columns: Loops
    summed: Loops
    left: Node
    entries: list[Entry] = field(default_factory=list)

    @property
    def indices(self) -> list[Node]:
        return [entry.index for entry in self.entries]

    @property
    def placing(self) -> list[Loop]:
        return by_stride([*self.batch, *self.rows, *self.columns], self.entries[0].index)

    def is_worthwhile(self) -> bool:
        m, n, k = count(self.rows), count(self.columns) * len(self.entries), count(self.summed)
        large = m >= LEAST_ROWS and n >= LEAST_COLUMNS and count(self.batch) * m * n * k >= LEAST_WORK
        return large and one_to_one(self.indices, self.placing)

    def mirrored(self, values: Sequence[Node]) -> list[Node] | None:
        """With rows and columns swapped, if they are alike."""
        if [x.index.value or x.count for x in self.rows] != [x.index.value or x.count for x in self.columns]:
            return None
        pairs = [(a.index, b.index) for a, b in zip(self.rows, self.columns)]
        return walk.substitute(values, dict(pairs) | {b: a for a, b in pairs})

    def is_symmetric(self) -> bool:
        factors = self.entries[0].term.factors
        swapped = self.mirrored(factors) if len(self.entries) == 1 else None
        return swapped is not None and sorted(x.serial for x in swapped) == sorted(x.serial for x in factors)


def contractions(rule: Rule) -> tuple[list[Contraction], Rule]:
    """Those of a rule's terms that are worth a matrix product, and the rest of it."""
    placing = frozenset(placing_loops(rule))
    summed = tuple(loop for loop in rule.loops if loop not in placing)
    if (
        rule.direction
        or not placing
        or count(summed) < LEAST_TERMS
        or count(rule.loops) * len(rule.values) < LEAST_WORK
    ):
        return [], rule
    terms = [(index, term) for index, value in zip(rule.indices, rule.values) for term in products(value)]
    found, terms = _grouped(terms, rule.loops, placing, summed)
    more, others = _grouped([(i, x) for i, term in terms for x in distributed(term)], rule.loops, placing, summed)
    rest = [(index, term.value) for index, term in (others if more else terms)]
    return found + more, Rule.of(rule.loops, rest, rule.apart) if found or more else rule


def _grouped(terms: Terms, loops: Loops, placing: frozenset[Loop], summed: Loops) -> tuple[list[Contraction], Terms]:
    """Entries that share a left factor are the columns of one product. Returns the terms that are left over too."""
    groups, rest = dict[tuple[object, ...], Contraction](), Terms()
    for index, term in terms:
        if not (one := _contraction(index, term, loops, placing, summed)):
            rest.append((index, term))
            continue
        key: tuple[object, ...] = (one.batch, one.rows, one.columns, one.left)
        while key in groups and (one.columns or index in groups[key].indices):
            key += (None,)
        groups.setdefault(key, replace(one, entries=[])).entries += one.entries
    rest += [(x.index, x.term) for group in groups.values() if not group.is_worthwhile() for x in group.entries]
    return [group for group in groups.values() if group.is_worthwhile()], rest


def _contraction(
    index: Node, term: Product, loops: Loops, placing: frozenset[Loop], summed: Loops
) -> Contraction | None:
    loops_of = dependence(term.factors, loops)
    inner = [x for x in term.factors if not loops_of[x] <= placing]
    uses = {loops_of[x] & placing for x in inner}
    greatest = [x for x in uses if not any(x < y for y in uses)]
    if not inner or frozenset().union(*uses) != placing:
        return None
    ordered = by_stride([loop for loop in loops if loop in placing], index)
    # The columns are the side that moves the output least.
    greatest.sort(key=lambda used: [loop in used for loop in reversed(ordered)])
    right = greatest.pop() if len(greatest) > 1 else frozenset()
    left = frozenset().union(*greatest)
    if right and right <= left:
        return None
    sides: tuple[list[Node], list[Node]] = [], []
    # What both sides could take goes with one that must be computed anyway, or else with the smaller.
    shared = [x for x in inner if loops_of[x] & placing <= left & right]
    for x in inner:
        if x not in shared:
            sides[loops_of[x] & placing <= right].append(x)
    cheaper = min((1, 0), key=lambda k: ([x.op for x in sides[k]] == ["read"], count((left, right)[k])))
    sides[cheaper if right else 1].extend(shared)
    batch, rows, columns = (tuple(x for x in ordered if x in own) for own in (left & right, left - right, right - left))
    scale = math.prod((x for x in term.factors if x not in inner), start=term.sign * ONE)
    left_value, right_value = (math.prod(side, start=ONE) for side in sides)
    order = by_stride(summed, left_value.args[0]) if left_value.op == "read" else summed
    return Contraction(batch, rows, columns, tuple(order), left_value, [Entry(index, right_value, scale, term)])


class Multiplier:
    """Stages contractions. `at` gives a template's values at a row; `borrow` lends a buffer, until `release`."""

    def __init__(
        self,
        at: Callable[[Sequence[Node], Rows], list[Node]],
        borrow: Callable[[Node, Type], Buffer],
        release: Callable[[Buffer], None],
    ) -> None:
        self._at, self._borrow, self._release = at, borrow, release

    def run(self, c: Contraction, out: Buffer, first: bool, type: Type, lower: bool = False) -> None:
        """Add to `out`; or if it is the `first` to write its entries, set them. `type` is that of the arithmetic.

        With `lower`, `out` is a square matrix by rows, of which only the lower triangle is needed.
        """
        self._type, self._lent = type, list[Buffer]()
        b, rights = position(c.batch), [x.right for x in c.entries]
        left = self._operand([c.left], c.batch, c.rows, c.summed)
        same = c.mirrored([c.left]) == rights
        right = left if same else self._operand(rights, c.batch, c.columns, c.summed)
        scales, symmetric = {x.scale for x in c.entries}, c.is_symmetric()
        lower &= not c.batch and len(c.rows) == len(c.columns) == 1
        plain = not (symmetric or lower) and not any(x.term.guarded for x in c.entries) and scales in ({ONE}, {-ONE})
        direct = _view(out, c.indices, c.batch, c.columns, c.rows) if plain and out.type == type else None
        result = direct or self._packed(len(rights), c.batch, c.columns, c.rows, turned=True)
        alpha, beta = (1 if scales == {ONE} else -1, int(not first)) if direct else (1, 0)
        if c.batch:
            gemm_batch(row_count(c.batch), lambda k: (result.of(k).T, left.of(k), right.of(k).T), alpha, beta)
        else:
            gemm(result.matrix.T, left.matrix, right.matrix.T, alpha, beta, lower=symmetric or lower)

        def add(rows: Rows) -> None:
            member, i, j = walk.substitute([b, position(c.rows), position(c.columns)], rows)
            if symmetric:
                i, j = maximum(i, j), minimum(i, j)
            values = [
                scale * result.of(member)[j + k, i]
                for k, scale in enumerate(self._at([x.scale for x in c.entries], rows))
            ]
            values = [select(j <= i, x, 0.0) for x in values] if lower else values
            if any(x.term.guarded for x in c.entries):
                values = self._repaired(c, values, rows)
            for index, value in zip(self._at(c.indices, rows), values):
                out[index] = value if first else out[index] + value

        if not direct:
            each_row(c.placing, add)
        for buffer in self._lent:
            self._release(buffer)

    def _repaired(self, c: Contraction, values: list[Node], rows: Rows) -> list[Node]:
        """A guard makes 0·∞ zero, and a matrix product does not. So what is not finite is added up again as written."""
        sums = [Local(F64, x) for x in values]
        with when(~finite(total(values))):
            for x in sums:
                x.set(0)
            with serial(0, row_count(c.summed)) as k:
                for x, term in zip(sums, self._at([x.term.value for x in c.entries], rows | rows_at(c.summed, k))):
                    x.set(x + term)
        return [x.node() for x in sums]

    def _operand(self, values: list[Node], batch: Loops, own: Loops, summed: Loops) -> _Stack:
        """With a row for each of the `own` loops' rows, or for each value. It is computed unless it lies ready."""
        loaded = []
        if all(x.op == "read" for x in values):
            with tentatively():
                loaded = [_uncast(x) for x in self._at(values, {})]
        ready = loaded and all(x.op == "load" and x.type == self._type and x.value is loaded[0].value for x in loaded)
        if ready and (found := _view(loaded[0].value, [x.args[0] for x in loaded], batch, own, summed)):
            return found
        # It is laid out as the first matrix that it reads is.
        loops_of = dependence(values, loops := [*batch, *own, *summed])
        if wide := [x for x in walk.nodes(values) if x.op == "read" and len(loops_of[x]) > 1]:
            loops = by_stride(loops, max(wide, key=lambda x: len(loops_of[x])).args[0])
        stack = self._packed(len(values), batch, own, summed, turned=loops[-1] in own)

        def store(rows: Rows) -> None:
            member, i, k = walk.substitute([position(batch), position(own), position(summed)], rows)
            for e, value in enumerate(self._at(values, rows)):
                stack.of(member)[i + e, k] = value

        each_row(loops, store)
        return stack

    def _packed(self, entries: int, batch: Loops, own: Loops, other: Loops, turned: bool) -> _Stack:
        rows, columns = fixed_count(own) * entries, fixed_count(other)
        self._lent.append(buffer := self._borrow(row_count([*batch, *own, *other]) * entries, self._type))
        return _Stack((Matrix.by_columns if turned else Matrix.by_rows)(buffer, rows, columns), rows * columns)


class _Stack(NamedTuple):
    """Matrices at equal distances."""

    matrix: Matrix
    stride: Node

    def of(self, member: Node) -> Matrix:
        return replace(self.matrix, start=self.matrix.start + member * self.stride)


def _uncast(x: Node) -> Node:
    return x.args[0] if x.op == "cast" else x


def _view(buffer: Buffer, indices: Sequence[Node], batch: Loops, own: Loops, other: Loops) -> _Stack | None:
    """The entries at some indices as matrices that BLAS can take, if they are that."""
    atoms, start = (
        linear(indices[0])[0],
        walk.substitute(indices[:1], {x.index: const(0) for x in (*batch, *own, *other)}),
    )
    counters = {x.index for x in (*batch, *own, *other)}
    if any(x.op not in ("size", "const", "add", "mul") for x in walk.nodes(set(atoms) - counters)):
        return None
    apart, down, across = (_stride(atoms, loops) for loops in (batch, own, other))
    if len(indices) > 1:
        gaps = {b - a for a, b in pairwise(indices)}
        down = gap.value if len(gaps) == 1 and (gap := gaps.pop()).op == "const" else None
    if apart is None or not down or not across:
        return None
    rows, columns = fixed_count(own) * len(indices), fixed_count(other)
    fits = [x.op == "const" and x.value <= stride for x, stride in ((rows, across), (columns, down))]
    if not ((down == 1 and fits[0]) or (across == 1 and fits[1])):
        return None
    return _Stack(Matrix(buffer, rows, columns, const(down), const(across), start[0]), const(apart))


def _stride(atoms: Mapping[Node, int], loops: Loops) -> int | None:
    """That of the loops as one, if they are evenly spaced."""
    strides = [atoms.get(x.index, 0) for x in loops]
    even = all(x.index.value and a == b * x.index.value for a, b, x in zip(strides, strides[1:], loops[1:]))
    return 0 if not loops else strides[-1] if even and strides[-1] >= 0 else None
