"""Forms to differentiate in place of operations that stay finite where their argument overflows, as 1/(1 + exp z).

The chain rule gives 0 · ∞ there. So a value u that may overflow is written as a ratio m/t, where m is moderate and the
scale t is a constant that may underflow: the shift of log-sum-exp (Blanchard, Higham and Higham, 2021), carried through
sums and products. The identity holds for any t, so derivatives of every order are exact. Below LARGE, t is 1.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from caspar.ir.scalar.node import ONE, REAL, Node, finite, make, minimum, select, sqrt
from caspar.ir.scalar.walk import postorder

#: Its fourth power is finite in float32, and past it cosh and sinh are exp/2 to rounding in float64.
LARGE = 2.0**25
#: Past this argument, exponential tails are exactly flat. Constant powers up to this degree count as polynomials.
FLAT, DEGREE = 1e3, 8
_HOMOGENEOUS = ("add", "sub", "hypot", "maximum")
_CARRYING = (*_HOMOGENEOUS, "mul", "neg", "abs", "square", "sqrt")
_SATURATING = ("exp", "expm1", "tanh", "erf", "erfc", "ndtr", "logistic")
_COMPRESSING = ("reciprocal", "log", "log10", "log1p", "atan", "atan2", "pow")


class _Ratio(NamedTuple):
    value: Node
    scale: Node


def stable_forms(order: Sequence[Node], leaves: Container[Node]) -> dict[Node, Node]:
    """For those nodes of a walk that need one, another node with the same derivatives."""
    large: set[Node] = set()
    wanted = []
    for node in order:
        if node in leaves or node.type < REAL:
            continue
        if not large.isdisjoint(node.args):
            if node.op in _SATURATING or node.op in _COMPRESSING or (node.op == "div" and node.args[1] in large):
                wanted.append(node)
            elif node.op in _CARRYING or node.op == "div":
                large.add(node)
        if _may_overflow(node, large):
            large.add(node)
    ratios = _Ratios()
    for node in postorder(wanted, lambda x: [arg for arg in x.args if arg in large]):
        if node in large:
            ratios[node] = _ratio(node, ratios)
    return {node: _stable_form(node, ratios) for node in wanted}


class _Ratios(dict[Node, _Ratio]):
    def __missing__(self, node: Node) -> _Ratio:
        return _Ratio(node, ONE)


def _may_overflow(node: Node, large: Container[Node]) -> bool:
    if node.op == "pow":
        x, p = node.args
        return p.op != "const" or (p.value > 0 if x in large else abs(p.value) > DEGREE)
    if node.op in ("exp", "expm1"):
        (z,) = node.args
        return z.op != "drift" and not (z.op == "neg" and z.args[0].op in ("square", "abs"))
    return node.op in ("cosh", "sinh")


def _growth(logarithm: Node) -> Node:
    """One, with the relative derivatives of exp(logarithm)."""
    return make("exp", make("drift", logarithm))


def _log_of_power(x: Node, p: Node, ratios: _Ratios) -> Node:
    """An infinite logarithm only ever meets a power that has vanished, and their product tends to zero."""
    split = x.op in ("mul", "div") and x not in ratios  # a factor that is zero then spoils no other's slope
    a, b = (make("log", abs(part)) for part in (x.args if split else ratios[x]))
    logarithm = a + b if split and x.op == "mul" else a - b
    return p * select(finite(logarithm), logarithm, make("drift", logarithm))


def _share(scale: Node, other: Node) -> Node:
    """min(scale, other) / scale, also where both are zero."""
    return other if scale is ONE else ONE if other in (scale, ONE) else select(scale <= other, 1.0, other / scale)


def _over_one_scale(a: _Ratio, b: _Ratio) -> tuple[Node, Node, Node]:
    scale = b.scale if a.scale is ONE else a.scale if b.scale is ONE else minimum(a.scale, b.scale)
    return a.value * _share(a.scale, b.scale), b.value * _share(b.scale, a.scale), scale


def _ratio(u: Node, ratios: _Ratios) -> _Ratio:
    a, b = ratios[u.args[0]], ratios[u.args[-1]]
    if u.op in _HOMOGENEOUS:
        *values, scale = _over_one_scale(a, b)
        return _Ratio(make(u.op, *values), scale)
    if u.op in ("mul", "square", "div"):
        return _Ratio(a.value / b.value, a.scale) if u.op == "div" else _Ratio(a.value * b.value, a.scale * b.scale)
    if u.op in _CARRYING:
        return _Ratio(make(u.op, a.value), sqrt(a.scale) if u.op == "sqrt" else a.scale)
    z, size = u.args[0], u if u.op in ("exp", "cosh") else abs(u)
    scale = make("freeze", select(size > LARGE, LARGE / size, 1.0))
    if z in ratios and u.op != "pow":  # as in exp(exp z), where the argument's own slope may overflow
        z = select(finite(u), z, 0.0)
    if u.op == "expm1":
        value = (LARGE + scale) * _growth(z) - scale
    else:
        logarithm = _log_of_power(z, u.args[1], ratios) if u.op == "pow" else z if u.op == "exp" else abs(z)
        value = (LARGE if size is u else LARGE * make("sign", make("freeze", u))) * _growth(logarithm)
    return _Ratio(select(size > LARGE, value, u), scale)


def _stable_form(y: Node, ratios: _Ratios) -> Node:
    u, a, b = y.args[0], ratios[y.args[0]], ratios[y.args[-1]]
    if y.op == "div":
        return a.value * (ONE if a.scale is b.scale else b.scale / a.scale) / b.value
    if y.op == "reciprocal":
        return a.scale / a.value
    if y.op in ("log", "log10", "log1p"):
        return make("log", a.scale + a.value) if y.op == "log1p" else make(y.op, a.value)
    if y.op in ("atan", "atan2"):
        return make("atan2", *(a if y.op == "atan" else _over_one_scale(a, b)[:2]))
    plain, still = make(y.op, *(make("opaque", x) if x in ratios else x for x in y.args)), make("freeze", y)
    if y.op != "pow":
        return select(u < -FLAT if y.op in ("exp", "expm1") else abs(u) > FLAT, still, plain)
    p = y.args[1]
    if u in ratios:
        plain = select(abs(u) > LARGE, still * _growth(_log_of_power(u, p, ratios)), plain)
    return select(y.eq(0) & (abs(p) > FLAT), still, plain) if p in ratios else plain
