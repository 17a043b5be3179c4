"""Local rewrites, tried as each node is made. A rule returns the simpler node, or None where it does not apply."""

from __future__ import annotations

import math
from collections.abc import Callable

from caspar.ir.scalar.node import FALSE, ONE, RULES, TRUE, ZERO, Node, Rule, const, is_number, make


def rule(*ops: str, either_order: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in ops:
            RULES[op].append(function)
            if either_order:
                RULES[op].append(lambda a, b: function(b, a))
        return function

    return register


def _inside(x: Node, *ops: str) -> Node | None:
    """The argument of ops[0](ops[1](...)), if x has that form."""
    for op in ops:
        if x.op != op:
            return None
        x = x.args[0]
    return x


def _constant_and_rest(x: Node, op: str) -> tuple[float, Node] | None:
    if x.op == op:
        for a, b in (x.args, x.args[::-1]):
            if a.op == "const":
                return a.value, b
    return None


def _addends(x: Node, most: int = 64) -> list[Node]:
    """The terms of a sum. Past `most`, a partial sum is left whole."""
    done: list[Node] = []
    pending = [x]
    while pending:
        term = pending.pop()
        if term.op == "add" and len(done) + len(pending) < most:
            pending += term.args[::-1]
        else:
            done.append(term)
    return done


# Sums


@rule("add", either_order=True)
def add_zero_or_negative(a: Node, b: Node) -> Node | None:
    return a if is_number(b, 0) else a - b.args[0] if b.op == "neg" else None


@rule("add", either_order=True)
def add_constants(a: Node, b: Node) -> Node | None:
    """(x + c) + d, only where c + d is exact: an offset that the user took off first must stay off."""
    inner = _constant_and_rest(a, "add") if b.op == "const" else None
    if inner is None or not math.isfinite(both := inner[0] + b.value):
        return None
    return inner[1] + both if math.fsum([inner[0], b.value, -both]) == 0 else None  # the sum is exact


@rule("add", either_order=True)
def sine_and_cosine(a: Node, b: Node) -> Node | None:
    angle = _inside(a, "square", "sin")
    return ONE if angle is not None and angle is _inside(b, "square", "cos") else None


@rule("add", either_order=True)
def exp_minus_one(a: Node, b: Node) -> Node | None:
    return make("expm1", a.args[0]) if a.op == "exp" and is_number(b, -1) else None


@rule("sub")
def subtract(a: Node, b: Node) -> Node | None:
    if a is b:
        return ZERO
    if b.op in ("const", "neg"):
        return a + -b
    if is_number(a, 1) and b.op == "exp":
        return -make("expm1", b.args[0])
    return -b if is_number(a, 0) else -(a.args[0] + b) if a.op == "neg" else None


@rule("neg")
def negate_twice(x: Node) -> Node | None:
    return _inside(x, "neg")


# Products and powers


@rule("mul", either_order=True)
def multiply_by_constant(a: Node, b: Node) -> Node | None:
    if a.op != "const":
        return None
    if a.value in (0, 1, -1):
        return ZERO if a.value == 0 else b if a.value == 1 else -b
    inner = _constant_and_rest(b, "mul")
    return a.value * inner[0] * inner[1] if inner and 1e-30 < abs(a.value * inner[0]) < 1e30 else None


@rule("mul", either_order=True)
def sign_out_of_product(a: Node, b: Node) -> Node | None:
    return -(a.args[0] * b) if a.op == "neg" else None


@rule("mul")
def multiply_by_itself(a: Node, b: Node) -> Node | None:
    return make("square", a) if a is b else None


@rule("div")
def divide(a: Node, b: Node) -> Node | None:
    if is_number(a, 0):
        return ZERO
    if b.op == "const" and abs(math.frexp(b.value)[0]) == 0.5 and 1e-30 < abs(b.value) < 1e30:
        return (1 / b.value) * a  # exact for a power of two
    return -(a.args[0] / b) if a.op == "neg" else -(a / b.args[0]) if b.op == "neg" else None


@rule("pow")
def simple_power(x: Node, p: Node) -> Node | None:
    if p.op != "const":
        return None
    if p.value in (0, 1):
        return x if p.value else ONE
    if p.value in (2, 0.5):
        return make("square" if p.value == 2 else "sqrt", x)
    if x.op in ("root", "hypot", "abs") and p.value % 2 == 0:
        return make("square", x) ** (p.value / 2)
    return None


@rule("square")
def square_of_norm(x: Node) -> Node | None:
    """The squared norm is smooth where the norm is not."""
    if x.op == "hypot":
        return x.args[0] ** 2 + x.args[1] ** 2
    if x.op in ("mul", "div") and any(arg.op in ("root", "hypot", "abs") for arg in x.args):
        return make(x.op, x.args[0] ** 2, x.args[1] ** 2)
    return x.args[0] if x.op == "root" else x.args[0] ** 2 if x.op in ("neg", "abs") else None


# Stable forms


@rule("sqrt")
def root_of_squares(x: Node) -> Node | None:
    terms = _addends(x)
    if any(term.op != "square" for term in terms):
        return None
    sides = [term.args[0] for term in terms]
    return abs(sides[0]) if len(sides) == 1 else make("hypot", *sides) if len(sides) == 2 else make("root", x)


@rule("log")
def log_of_exponentials(x: Node) -> Node | None:
    """log Σ exp, which does not overflow."""
    terms = _addends(x)
    if not all(term.op == "exp" or (term.op == "const" and term.value > 0) for term in terms):
        return None
    result, *others = (term.args[0] if term.op == "exp" else const(math.log(term.value)) for term in terms)
    for exponent in others:
        result = make("logaddexp", result, exponent)
    return result


@rule("log")
def log_near_one(x: Node) -> Node | None:
    if x.op == "sub" and is_number(x.args[0], 1):
        return make("log1p", -x.args[1])
    parts = _constant_and_rest(x, "add")
    return make("log1p", parts[1]) if parts and parts[0] == 1 else None


@rule("log1p")
def softplus(x: Node) -> Node | None:
    return make("logaddexp", 0, x.args[0]) if x.op == "exp" else None


# Conditions


@rule("select")
def decided_choice(condition: Node, a: Node, b: Node) -> Node | None:
    if condition.op == "not":
        return make("select", condition.args[0], b, a)
    return a if condition is TRUE or a is b else b if condition is FALSE else None


@rule("maximum", "minimum", "and", "or")
def with_itself(a: Node, b: Node) -> Node | None:
    return a if a is b else None


@rule("and", either_order=True)
def and_constant(a: Node, b: Node) -> Node | None:
    return b if a is TRUE else FALSE if a is FALSE or a is _inside(b, "not") else None


@rule("or", either_order=True)
def or_constant(a: Node, b: Node) -> Node | None:
    return b if a is FALSE else TRUE if a is TRUE or a is _inside(b, "not") else None


@rule("not")
def not_twice(x: Node) -> Node | None:
    return _inside(x, "not")
