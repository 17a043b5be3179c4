"""The table of special functions. Each is a formula in simple operations, which every target runs.

`name'` is the derivative of `name`, `name''` the second, and so on. Where no closed form keeps its digits in the tails
and at zero, that is the derivative of the formula itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from caspar.ir.scalar import walk
from caspar.ir.scalar.intervals import INF
from caspar.ir.scalar.node import F64, Node, Op, leaf, make, maximum, select, total
from caspar.ir.scalar.rules import rule
from caspar.ir.scalar.special import bessel, bounds, faddeeva, gamma, normal
from caspar.ir.scalar.special.formulas import slope

Formula = Callable[..., Node]
#: For each function, what makes the operation for its derivative of any order, from that one's name and the order.
_FAMILIES: dict[str, Callable[[str, int], Op]] = {}


def operation(name: str) -> Op:
    """Raises KeyError for what is no special function."""
    family = name.rstrip("'")
    return _FAMILIES[family](name, len(name) - len(family))


def _compiled(name: str, formula: Formula, arity: int, slopes: Callable[..., list[Node]] | None, **facts: Any) -> Op:
    """An operation that works in float64, whatever its arguments are. `slopes` takes its result and its arguments."""

    @cache
    def body() -> tuple[list[Node], Node]:
        arguments = [leaf(F64) for _ in range(arity)]
        return arguments, walk.expand([formula(*arguments)])[0]

    def value(*numbers: Any) -> Any:
        arguments, result = body()
        given = {x: np.asarray(number, float) for x, number in zip(arguments, numbers, strict=True)}
        return np.asarray(walk.evaluate([result], lambda x, _: given[x])[0], np.result_type(*numbers, 1.0))[()]

    operands = ", ".join(f"{{{k}}}" for k in range(arity))
    spelling = "special_" + name.replace("'", "_d") + f"({operands})"
    facts = {"interval": partial(bounds.through, body)} | facts
    return Op(value, spelling, slopes and _tangent(slopes), body=body, **facts)


def _tangent(slopes: Callable[..., list[Node]]) -> Formula:
    def tangent(y: Node, *both: Node) -> Node:
        x, dx = both[: len(both) // 2], both[len(both) // 2 :]
        return total(factor * d for factor, d in zip(slopes(y, *x), dx, strict=True))

    return tangent


def _unary(
    family: str, formula: Formula, bound: Any, closed: Formula | None = None, first: Formula | None = None, **facts: Any
) -> None:
    """`closed` is its slope in other operations, from (y, x). `first` is a formula for its slope."""

    def entry(name: str, order: int) -> Op:
        def derivative(x: Node) -> Node:
            y = first(x) if first and order else formula(x)
            for _ in range(order - bool(first)):
                y = slope(y, x)
            return y

        def slopes(y: Node, x: Node) -> list[Node]:
            return [closed(y, x) if closed and not order else make(name + "'", x)]

        return _compiled(name, derivative, 1, slopes, **({} if order else facts | {"interval": partial(bound, name)}))

    _FAMILIES[family] = entry


def _times_log(name: str, log: str, least: float) -> None:
    """x log(y - least), which is 0 where x is."""

    def formula(x: Node, y: Node) -> Node:
        return select(x.eq(0) & y.eq(y), 0.0, x * make(log, y))

    def slopes(_: Node, x: Node, y: Node) -> list[Node]:
        return [make(log, y), make("gate", 1 / (y - least), x)]

    facts = {"interval": partial(bounds.times_log, log), "domain": (least, INF, True)}
    _FAMILIES[name] = lambda _, order: _compiled(name, formula, 2, slopes, **facts)


def _complex(real: str, imaginary: str, entry: Callable[[str, int, int], Op]) -> None:
    """`entry` also takes the part: 0 or 1."""
    for part, family in enumerate((real, imaginary)):
        _FAMILIES[family] = partial(entry, part=part)  # type: ignore[call-arg]


def _wofz(name: str, order: int, part: int) -> Op:
    slopes = partial(faddeeva.slopes, ("wofz_real", "wofz_imag"), order, part)
    expand, bound = partial(faddeeva.wofz, order, part), partial(bounds.wofz, part)
    return Op(tangent=_tangent(slopes), expand=expand, interval=None if order else bound, recedes=True)


def _voigt(name: str, order: int, part: int) -> Op:
    def slopes(y: Node, x: Node, sigma: Node, width: Node) -> list[Node]:
        by_x, by_width = faddeeva.slopes(("voigt_profile", "voigt_dispersion"), order, part, y, x, sigma, width)
        return [by_x, sigma * make(name + "''", x, sigma, width), by_width]  # the heat equation, which does not cancel

    expand, bound = partial(faddeeva.voigt, order, part), None if order or part else bounds.voigt
    return Op(tangent=_tangent(slopes), expand=expand, interval=bound, depth=faddeeva.voigt_depth, recedes=True)


def _core(name: str, order: int, part: int) -> Op:
    return _compiled(name, partial(faddeeva.core, part), 3, None, interval=partial(bounds.core, name))


def _wings(name: str, order: int, part: int) -> Op:
    return _compiled(name, partial(faddeeva.wings, order, part), 3, None)


def _gauss(x: Node) -> Node:
    return make("exp", -(x * x))


_POLES: dict[str, Any] = {"domain": (0, INF, False), "poles": True}
_ROOT_PI = math.sqrt(math.pi)

_unary("erfc", normal.erfc, bounds.monotone(0, 2), lambda y, x: -2 / _ROOT_PI * _gauss(x), depth=lambda x: x * x)
_unary("erfcx", normal.erfcx, bounds.monotone(0, INF), recedes=True)
_unary(
    "ndtr",
    normal.ndtr,
    bounds.monotone(0, 1),
    lambda y, x: normal.ROOT_HALF / _ROOT_PI * _gauss(normal.ROOT_HALF * x),
    depth=lambda x: x * x / 2,
)
_unary("log_ndtr", normal.log_ndtr, bounds.monotone(-INF, 0), depth=lambda x: maximum(x, 0) ** 2 / 2)
_unary("logit", normal.logit, bounds.logit, lambda y, p: 1 / (p * (1 - p)), domain=(0, 1, False))
_unary("gamma", gamma.gamma, bounds.gamma, lambda y, x: y * make("digamma", x), **_POLES)
_unary("gammaln", gamma.gammaln, bounds.gammaln, lambda y, x: make("digamma", x), **_POLES)
_unary("digamma", gamma.digamma, bounds.digamma, first=gamma.trigamma, **_POLES)
_unary("j0", partial(bessel.j, 0), bounds.wave, lambda y, x: -make("j1", x), recedes=True)
_unary("j1", partial(bessel.j, 1), bounds.wave, recedes=True)
_unary("i0", partial(bessel.i, 0), bounds.monotone(1, INF, turns=[0]), lambda y, x: make("i1", x), depth=abs)
_unary("i1", partial(bessel.i, 1), bounds.monotone(-INF, INF), depth=abs)
_unary("i0e", partial(bessel.scaled_i, 0), bounds.monotone(0, 1, turns=[0]), recedes=True)
_unary("i1e", partial(bessel.scaled_i, 1), bounds.monotone(-1, 1, turns=bessel.I1E_PEAKS), recedes=True)
_times_log("xlogy", "log", 0)
_times_log("xlog1py", "log1p", -1)
_complex("wofz_real", "wofz_imag", _wofz)
_complex("voigt_profile", "voigt_dispersion", _voigt)
# What those two expand to, once no more derivatives will be taken.
_complex(*faddeeva.CORE, _core)
_complex(*faddeeva.WINGS, _wings)


@rule("log")
def log_of_ndtr(x: Node) -> Node | None:
    return make("log_ndtr", *x.args) if x.op == "ndtr" else None
