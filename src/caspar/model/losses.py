"""Least squares, and the robust losses ρ(s) of a row's squared norm s. Scales are in the residual's units."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from caspar.errors import ModelError
from caspar.model.axis import Axis, AxisKind
from caspar.model.complex import pairs
from caspar.model.elementwise import log1p, sqrt, where
from caspar.model.expr import Expr, Formula, apply, asexpr, is_symbolic, real_array
from caspar.model.reductions import Sum, reduce
from caspar.model.traversal import affected, parts_of, replace, walk


@dataclass(frozen=True)
class Loss:
    """A loss with ρ(0) = 0 and ρ'(0) = 1. The scale may be a number, a parameter, or one value for each row."""

    scale: Any = 1.0

    def __post_init__(self) -> None:
        if not is_symbolic(self.scale):
            scale = real_array(self.scale, "A loss's scale")
            if not ((scale > 0) & (scale < float("inf"))).all():
                raise ModelError(f"The scale of {type(self).__name__} must be positive and finite; got {self.scale}")

    def __call__(self, s: Any) -> Expr:
        return _marked(lambda s: self.rho(s, asexpr(self.scale)), s)

    def rho(self, s: Expr, a: Expr) -> Expr:
        raise NotImplementedError


class Huber(Loss):
    """Quadratic up to the scale, then linear."""

    def rho(self, s: Expr, a: Expr) -> Expr:
        return where(s <= a**2, s, 2 * a * sqrt(s) - a**2)


class Cauchy(Loss):
    """Grows as the logarithm."""

    def rho(self, s: Expr, a: Expr) -> Expr:
        return a**2 * log1p(s / a**2)


class SoftL1(Loss):
    """A smooth Huber loss: 2a²(√(1 + s/a²) - 1), written so that small s loses no digits."""

    def rho(self, s: Expr, a: Expr) -> Expr:
        return 2 * s / (sqrt(1 + s / a**2) + 1)


class Tukey(Loss):
    """a²/3 · (1 - (1 - s/a²)³), and constant past the scale: outliers have no gradient."""

    def rho(self, s: Expr, a: Expr) -> Expr:
        u = s / a**2
        return where(s > a**2, a**2 / 3, s * (1 - u + u**2 / 3))


class Graduated(Loss):
    """min(s, a²): rows past the scale are rejected. `solve` reaches it by smoother losses, so the start may be far."""

    def rho(self, s: Expr, a: Expr) -> Expr:
        limit = a**2
        return apply("graduated", s, limit, where(s > limit, limit, s))

    def rejects(self, r: Any) -> Expr:
        """For each row of the residuals r, whether it lies past the scale. Read it as `result[loss.rejects(r)]`."""
        return _row_sums(_squares(r)) > asexpr(self.scale) ** 2


def graduated_in(formulas: Sequence[Expr], unknowns: Iterable[Expr]) -> list[Expr]:
    """The graduated losses that the unknowns reach. Each has the arguments s, a² and ρ(s)."""
    found = {e for e in parts_of(formulas) if e.op == "apply" and e.attr == "graduated"}
    order = walk(formulas) if found else []
    found &= affected(order, unknowns)
    return [e for e in order if e in found]


def least_squares(r: Any, loss: Callable[[Expr], Any] | None = None) -> Expr:
    """The scalar ½ Σ ρ(‖row‖²), over the leading axis of r (its entries, if it has one axis). r may be complex."""
    squares = _squares(r)
    if loss is None:
        return 0.5 * Sum(squares)
    if isinstance(loss, type) or not callable(loss):
        raise ModelError(f"`loss` must be like caspar.Huber(1.0), or a function of the squared norm; got {loss!r}")
    s = _row_sums(squares)
    return 0.5 * Sum(loss(s) if isinstance(loss, Loss) else _marked(loss, s))


def with_whole_rows(objective: Expr) -> Expr:
    """The same cost. A short sum is written out entry by entry, and only a loss tells which of those share a row."""
    marked = {}
    for e in walk([objective]):
        if e.op == "reduce" and e.attr[1:] == ("add", True) and not (e.ndim or e.free):
            squares = e.args[0]
            if squares.ndim > 1 and squares.args and (squares.args[0].op, squares.args[0].attr) == ("apply", "opaque"):
                marked[e] = Sum(_marked(lambda s: s, _row_sums(squares)))
    return replace([objective], marked)[0]


def _squares(r: Any) -> Expr:
    r = pairs.asexpr(r)
    r = pairs.packed(r if r.ndim else r[None])
    rows = r.axes[0]
    if rows.role == AxisKind.DATA and not rows.parts and not rows.factors:
        rows = Axis(rows.size, AxisKind.ROWS)
    return Formula("apply", [r], "opaque", (rows, *r.axes[1:])) ** 2


def _row_sums(squares: Expr) -> Expr:
    return reduce(squares, tuple(range(1, squares.ndim)), "add", in_row=True)


def _marked(rho: Callable[[Expr], Any], s: Any) -> Expr:
    """ρ(s). `opaque` and `robust` change no value; they let the solver find the residuals and the loss again."""
    s = apply("opaque", s)
    return apply("robust", s, rho(s))
