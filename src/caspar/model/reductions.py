"""Sums, extremes and other operations along an axis."""

from __future__ import annotations

import math
from typing import Any

from caspar.errors import ModelError
from caspar.ir.scalar.integers import product
from caspar.model import booleans, indexing, shaping
from caspar.model.axis import SHORT, Axis, AxisKind
from caspar.model.complex import products as complex_forms
from caspar.model.complex.lifting import linear, of_moduli, or_complex
from caspar.model.expr import AxisLike, Expr, Formula, apply, asexpr, is_symbolic, spelled

#: A sum over at most this many entries, none of them rows, is written out in the template that uses it.
UNROLLED = 256


def reduce(e: Expr, axis: AxisLike, op: str, keepdims: bool = False, in_row: bool = False) -> Expr:
    """Combine entries by the scalar operation `op`. `in_row` asks to unroll even axes that are rows."""
    over = shaping.positions(axis, e.ndim)
    kept = tuple(a for k, a in enumerate(e.axes) if k not in over)
    reduced = Formula("reduce", [e], (over, op, _unrolls(e, over, in_row)), kept) if over else e + 0
    return shaping.expand_dims(reduced, over) if keepdims and over else reduced


def _unrolls(e: Expr, over: tuple[int, ...], in_row: bool = False) -> bool:
    lengths = [e.shape[k] for k in over]
    if None in lengths or math.prod(lengths) > UNROLLED:
        return False
    axes = [part for k in over for part in e.axes[k].parts or e.axes[k].factors or [e.axes[k]]]
    longest = SHORT if e.free or len(over) < e.ndim else 8  # a list of data with nothing around it is better a loop

    def short(axis: Axis) -> bool:
        may_unroll = axis.role == AxisKind.DATA or bool(e.free)
        return axis.role == AxisKind.ENTRIES or (may_unroll and (axis.length or 0) <= longest)

    return in_row or (max(lengths) <= SHORT and all(map(short, axes)))


@linear
def Sum(e: Any, axis: AxisLike = None, *, keepdims: bool = False) -> Expr:
    """The sum of all entries, or along some axes."""
    e = asexpr(e)
    while axis is None and not keepdims and e.op == "reduce" and e.attr[1:] == ("add", False):
        e = e.args[0]
    return reduce(e, axis, "add", keepdims)


@linear
def mean(e: Any, axis: AxisLike = None, *, keepdims: bool = False) -> Expr:
    e = asexpr(e)
    return spelled(Sum(e, axis, keepdims=keepdims) / count(e, axis), "mean", e, axis=axis, keepdims=keepdims)


def count(e: Expr, axis: AxisLike) -> Expr:
    """How many entries a reduction combines. That of a loop is a run-time value, like the loop's length."""
    over = shaping.positions(axis, e.ndim)
    n = product(e.axes[k].size for k in over)
    return asexpr(n.value) if not over or _unrolls(e, over) else Formula("count", (), n, ())


@or_complex(complex_forms.product)
def Product(e: Any, axis: AxisLike = None, *, keepdims: bool = False) -> Expr:
    """The product of all entries, or along some axes."""
    e = asexpr(e)
    over = shaping.positions(axis, e.ndim)
    if not over or _unrolls(e, over):
        return reduce(e, over, "mul", keepdims)
    factors = e
    for k in sorted(over, reverse=True):  # the last of the running products has exact derivatives at zeros too
        before = (slice(None),) * k
        one = shaping.spread(asexpr(1), (*e.axes[:k], Axis(1), *e.axes[k + 1 :]))
        e = _scan(shaping.concatenate([one, e], k), k, "mul")[(*before, -1)]
    return spelled(shaping.expand_dims(e, over) if keepdims else e, "Product", factors, axis=axis, keepdims=keepdims)


def greatest(e: Any, axis: AxisLike = None, *, keepdims: bool = False) -> Expr:
    e = asexpr(e)
    over = shaping.positions(axis, e.ndim)
    if any(e.shape[k] == 0 for k in over):
        raise ModelError(f"An empty axis has no maximum or minimum; the shape is {e.shape}")
    if not over or _unrolls(e, over):
        return reduce(e, over, "maximum", keepdims)
    # The slope is the mean of those of the greatest entries, which are found by comparing stored values.
    e = Formula("buffer", [e], None, e.axes)
    top = _frozen_maximum(e, over)
    winners = apply("eq", e, top)
    slope = Sum(apply("select", winners, apply("drift", e), 0), over) / apply("maximum", Sum(winners, over), 1)
    value = top[tuple(0 if k in over else slice(None) for k in range(e.ndim))] + slope
    return shaping.expand_dims(value, over) if keepdims else value


def as_greatest(e: Expr) -> tuple[Expr, tuple[int, ...]] | None:
    """If `greatest` has made e: the array, and the axes."""
    top = e
    if e.op == "apply" and e.attr == "add" and e.args[0].op == "view" and e.args[1].attr == "div":
        while (top := top.args[0]).op == "view":
            pass
    if top.op != "reduce" or top.attr[1] != "maximum":
        return None
    (array,), frozen = top.args, top.args[0].attr == "freeze"
    if top is e:
        return None if frozen else (array, top.attr[0])
    return (array.args[0].args[0], top.attr[0]) if frozen and array.args[0].op == "buffer" else None


def amax(e: Any, axis: AxisLike = None, *, keepdims: bool = False) -> Expr:
    e = asexpr(e)
    return spelled(booleans.like(greatest(e, axis, keepdims=keepdims), e), "max", e, axis=axis, keepdims=keepdims)


def amin(e: Any, axis: AxisLike = None, *, keepdims: bool = False) -> Expr:
    e = asexpr(e)
    return spelled(booleans.like(-greatest(-e, axis, keepdims=keepdims), e), "min", e, axis=axis, keepdims=keepdims)


def _frozen_maximum(e: Expr, axis: AxisLike) -> Expr:
    return reduce(apply("freeze", e), axis, "maximum", keepdims=True)


def _shifted(e: Expr, axis: AxisLike) -> tuple[Expr, Expr]:
    """exp(e - shift) and the shift that keeps it from overflowing."""
    top = _frozen_maximum(e, axis)
    shift = apply("select", abs(top) < math.inf, top, 0)
    return apply("exp", e - shift), shift


def logsumexp(e: Any, axis: AxisLike = None, *, keepdims: bool = False) -> Expr:
    """log Σ exp(e), without overflow."""
    e = asexpr(e)
    powers, shift = _shifted(e, axis)
    value = apply("log", Sum(powers, axis, keepdims=True)) + shift
    over = shaping.positions(axis, e.ndim)
    value = value if keepdims else value[tuple(0 if k in over else slice(None) for k in range(e.ndim))]
    return spelled(value, "logsumexp", e, axis=axis, keepdims=keepdims)


def softmax(e: Any, axis: AxisLike = None) -> Expr:
    """exp(e) / Σ exp(e), without overflow."""
    e = asexpr(e)
    powers, _ = _shifted(e, axis)
    return spelled(powers / Sum(powers, axis, keepdims=True), "softmax", e, axis=axis)


@of_moduli
def norm(e: Any, axis: AxisLike = None, *, keepdims: bool = False) -> Expr:
    """The Euclidean norm of all entries, or along some axes. Its derivative at zero is zero."""
    e = asexpr(e)
    if isinstance(axis, int | float) and axis >= max(e.ndim, 1):
        raise ModelError(
            f"axis={axis} does not suit an expression with {e.ndim} axes. `norm` is Euclidean, and its second argument "
            f"is an axis: for another norm, write numpy.linalg.norm(e, {axis})"
        )
    return spelled(apply("root", Sum(e**2, axis, keepdims=keepdims)), "norm", e, axis=axis, keepdims=keepdims)


def _scan(e: Expr, k: int, op: str) -> Expr:
    axis = e.axes[k]
    return Formula("scan", [e], (k, op), (*e.axes[:k], Axis(axis.size, axis.role), *e.axes[k + 1 :]))


def _running(e: Expr, axis: int | None, op: str) -> Expr:
    e = e.ravel() if axis is None and e.ndim != 1 else e
    return _scan(e, shaping.positions(axis, e.ndim)[0], op)


@linear
def cumsum(e: Any, axis: int | None = None) -> Expr:
    return _running(asexpr(e), axis, "add")


@or_complex(complex_forms.cumprod)
def cumprod(e: Any, axis: int | None = None) -> Expr:
    return _running(asexpr(e), axis, "mul")


@linear
def segment_sum(e: Any, index: Any, n: int) -> Expr:
    """n rows, of which row k is the sum of the rows of e whose index is k."""
    e = asexpr(e)
    if not hasattr(n, "__index__") or n < 0:
        raise ModelError(f"The number of segments must be a whole number; got {n!r}")
    index = asexpr(index) if is_symbolic(index) else index
    targets, check = indexing.checked_index(index, Axis(int(n)), f"the {n} segments of segment_sum")
    if targets.ndim != 1 or not e.ndim or len({e.shape[0], targets.shape[0]} - {None}) > 1:
        raise ModelError(f"segment_sum needs one index for each row; got shapes {e.shape} and {targets.shape}")
    return Formula("segment_sum", [e, targets], check, (Axis(int(n)), *e.axes[1:]))
