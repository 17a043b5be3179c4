"""Like sums over rows of differing number, such as one for each image, as one sum over all their rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from caspar.ir.scalar.walk import postorder
from caspar.model.axis import Axis
from caspar.model.expr import Constant, Expr, Formula
from caspar.model.reductions import Sum, reduce
from caspar.model.rolling.bundles import FEWEST, Homes
from caspar.model.rolling.signatures import Signatures
from caspar.model.rolling.template import Members, Template
from caspar.model.traversal import replace

#: With fewer lengths, each has a loop of its own.
FEWEST_LENGTHS = 4
#: An expression, and one of its axes.
Along: TypeAlias = tuple[Expr, int]
#: A function of one entry along an axis of each of some expressions.
Rule: TypeAlias = tuple[list[Along], Callable[..., Expr]]


class _NotByRows(Exception):
    pass


class RaggedTemplate(Template):
    """Member k has `lengths[k]` rows. An operation "rows" stands for a row of the constant in its `attr`."""

    def __init__(self, lengths: Sequence[int], homes: Homes) -> None:
        super().__init__(sum(lengths), homes)
        owners = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        self.member = Formula("take", [Constant(owners, limit=len(lengths)), self.row], (None,), ())

    def _merged(self, alike: Members, args: list[Expr]) -> Expr:
        if alike[0].op != "rows":
            return super()._merged(alike, args)
        parts, limits = [np.moveaxis(x.attr[0].value, x.attr[1], 0) for x in alike], [x.attr[0].limit for x in alike]
        narrow, limit = all(x.attr[0].narrow for x in alike), None if None in limits else max(limits)
        return Formula("take", [Constant(np.concatenate(parts), None, narrow, limit), self.row], (None,), alike[0].axes)


def ragged_sums(terms: Sequence[tuple[Expr, Expr] | None], homes: Homes) -> Iterator[tuple[list[int], Expr]]:
    """Each term is a factor and an array, of whose entries it is the sum. Yields the places and the total of some."""
    known = {k: term for k, term in enumerate(terms) if term and term[1].axes and None not in term[1].shape}
    if len({array.size for _, array in known.values()}) < FEWEST_LENGTHS:
        return
    signs, kinds = Signatures([], homes), dict[Hashable, list[tuple[int, int, Expr]]]()
    for k, (factor, array) in known.items():
        array = _unravelled(array)
        if array.size and (row := _row_of(array, axis := int(np.argmax(array.shape)))) is not None:
            signs.add([row := factor * row])
            kinds.setdefault(signs.of[row], []).append((k, array.shape[axis], row))
    for alike in kinds.values():
        places, lengths, rows = zip(*alike)
        if len(alike) >= FEWEST and len(set(lengths)) >= FEWEST_LENGTHS:
            template = RaggedTemplate(lengths, homes)
            if (formula := template.of(rows, len(signs.of) // 2)) is not None:
                yield list(places), Sum(template.over(formula))


def _unravelled(e: Expr) -> Expr:
    """With the same entries: an elementwise function of `x.ravel()` is that function of x."""
    chain = postorder([e], lambda x: [arg for arg in x.args if arg.axes] if x.op == "apply" else [])
    flat = [x for x in chain if x.op != "apply"]
    if e.ndim != 1 or len(flat) != 1 or flat[0].op != "reshape" or flat[0].size != e.size:
        return e
    while (inner := flat[-1].args[0]).op == "reshape":
        flat.append(inner)
    new = {flat[0]: inner}
    for x in chain[1:]:
        new[x] = Formula("apply", [new.get(arg, arg) for arg in x.args], x.attr, inner.axes)
    return new[e]


def _row_of(e: Expr, axis: int) -> Expr | None:
    """One entry along an axis, if that is a formula of the same entry of some constants. It lacks that axis."""
    rules: dict[Along, Rule] = {}
    rows: dict[Along, Expr] = {}
    try:
        for item in postorder([(e, axis)], lambda item: rules.setdefault(item, _rule(*item))[0]):
            needs, build = rules[item]
            rows[item] = build(*(rows[x] for x in needs))
    except _NotByRows:
        return None
    return None if rows[e, axis].free else rows[e, axis]


def _rule(e: Expr, axis: int) -> Rule:
    axes = (*e.axes[:axis], *e.axes[axis + 1 :])
    if isinstance(e, Constant):
        return [], lambda: Formula("rows", (), (e, axis), axes)
    if e.op == "apply":
        return _broadcast(e.args, e.shape, axis, lambda args: Formula(e.op, args, e.attr, axes))
    if e.op == "take" and axis < (rank := e.ndim - e.args[0].ndim + len(e.args) - 1):
        return _broadcast(e.args[1:], e.shape[:rank], axis, lambda own: Formula(e.op, [e.args[0], *own], e.attr, axes))
    if e.op == "concatenate" and axis != e.attr:
        return [(x, axis) for x in e.args], lambda *args: Formula(e.op, args, e.attr - (e.attr > axis), axes)
    if e.op == "reduce":
        over, op, unrolled = e.attr
        inner = [k for k in range(e.args[0].ndim) if k not in over][axis]
        return [(e.args[0], inner)], lambda x: reduce(x, tuple(k - (k > inner) for k in over), op, in_row=unrolled)
    if e.op == "reshape" and not axis and e.shape[:1] == e.args[0].shape[:1]:
        return [(e.args[0], 0)], lambda x: Formula(e.op, [x], None, axes)
    if e.op == "map" and not axis:
        inside = postorder(e.args, lambda x: [arg for arg in x.args if any(row is e.attr for row in arg.free)])
        takes = [x for x in inside if x.op == "take" and x.args[1] is e.attr and len(x.args) == 2]
        return [(x.args[0], 0) for x in takes], lambda *rows: replace(e.args, dict(zip(takes, rows)))[0]
    if e.op == "view" and len(along := [k for k, (outer, _, _) in enumerate(e.attr) if outer == axis]) == 1:
        return _through_view(e, axis, along[0], axes)
    raise _NotByRows


def _broadcast(args: Sequence[Expr], shape: Sequence[int], axis: int, build: Callable[[list[Expr]], Expr]) -> Rule:
    own = {x: k for x in args if (k := axis - len(shape) + x.ndim) >= 0}
    along = [x for x, k in own.items() if x.shape[k] == shape[axis]]
    first = {x: x[(slice(None),) * k + (0,)] for x, k in own.items() if x.shape[k] != shape[axis]}
    return [(x, own[x]) for x in along], lambda *rows: build([(first | dict(zip(along, rows))).get(x, x) for x in args])


def _through_view(e: Expr, axis: int, inner: int, axes: tuple[Axis, ...]) -> Rule:
    (array,), (_, start, step) = e.args, e.attr[inner]
    others = (x for k, x in enumerate(e.attr) if k != inner)
    mapping = tuple((k if k is None else k - (k > axis), first, stride) for k, first, stride in others)
    if (start, step, e.shape[axis]) == (0, 1, array.shape[inner]):
        return [(array, inner)], lambda x: Formula("view", [x], mapping, axes)
    if type(start) is not int or array.shape[inner] is None:
        raise _NotByRows
    index = Constant(start + step * np.arange(e.shape[axis], dtype=np.int32), limit=array.shape[inner])  # a slice
    whole = array.transpose([inner, *(k for k in range(array.ndim) if k != inner)])

    def build(i: Expr) -> Expr:
        return Formula("view", [Formula("take", [whole, i], (None,), whole.axes[1:])], mapping, axes)

    return [(index, 0)], build
