"""Operations that may leave their domains, or that can never be in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from caspar.analysis.ranges import DEEPEST, Ranges
from caspar.compiler.lower.values import value_of
from caspar.errors import ModelError
from caspar.ir.scalar.intervals import DOMAINS, Interval
from caspar.ir.scalar.node import OPS
from caspar.model import linalg
from caspar.model.constraints import Formulation
from caspar.model.elementwise import where
from caspar.model.expr import Constant, Expr, apply
from caspar.model.places import Place
from caspar.model.printing import brief
from caspar.model.products import diagonal
from caspar.model.reductions import Sum
from caspar.model.symbols import Symbol, named
from caspar.model.traversal import parts_of, place_of, walk
from caspar.model.vectorize import in_all_rows

#: Compiling looks at so many operations of each line, the first trips of a loop, and at so many constraints.
TRIPS, CONSTRAINTS = 8, 100
#: Whether all entries of an expression surely reach the result, or some do, or perhaps none.
NONE, SOME, ALL = range(3)
#: Whether x log y is defined depends on the zeros of x, and reading them would tie the cache to the data.
_NEVER_REFUSED = ("add", "sub", "mul", "neg", "xlogy", "xlog1py")
_DIVISIONS, _DEFINITE = ("div", "mod", "floordiv"), ("logdet", "cholesky")


class Risk(NamedTuple):
    """`operand` must lie between two limits. If those are None, it must not be zero."""

    e: Expr
    operand: Expr
    limits: tuple[float, float, bool] | None

    @property
    def definite(self) -> bool:
        return self.e.spelling is not None and self.e.spelling[0] in _DEFINITE

    @property
    def matrix(self) -> Expr | None:
        """One for which it is enough to be positive definite."""
        return self.operand if self.definite else _matrix_in_log(self.e)

    @property
    def poles(self) -> bool:
        """Whether, outside the limits, only the whole numbers are undefined."""
        return self.e.op == "apply" and OPS[self.e.attr].poles

    def need(self) -> str:
        if self.definite or self.limits is None:
            return f"{brief(self.operand)} {'to be positive definite' if self.definite else '!= 0'}"
        first, last, closed = self.limits
        upper = f" and <{'=' * closed} {last}" if last < np.inf else ""
        return f"{brief(self.operand)} >{'=' * closed} {first}{upper}{', or between its poles' * self.poles}"

    def judged(self, ranges: Ranges) -> tuple[Any, Any, Interval]:
        """For each entry: whether it may be undefined, whether it always is, and the operand's range."""
        x = ranges[diagonal(self.operand) if self.definite else self.operand]
        if self.limits is None:
            return x.holds(0), (x.low == 0) & (x.high == 0), x
        first, last, closed = self.limits
        if self.poles:
            may = np.ceil(x.low) <= np.minimum(x.high, first)
            return may, may & (x.low == x.high), x
        may = (x.low < first) | (x.high > last) if closed else (x.low <= first) | ((x.high >= last) & (last < np.inf))
        never = (x.high < first) | (x.low > last) | (not closed) & (x.high <= first) & (x.low < first)
        if self.definite:  # Gershgorin's discs
            size = np.maximum(*map(abs, ranges[self.operand][:2]))
            size = np.broadcast_to(size, [n or 1 for n in self.operand.shape])
            may = may | ~(x.low > np.where(np.eye(size.shape[-1]), 0, size).sum(-1))
        return may, never, x


def _matrix_in_log(e: Expr) -> Expr | None:
    """The a of log(det(a)), which is one operation so that it cannot overflow."""
    inner = e.spelling[1][0].spelling if e.spelling and e.spelling[0] == "log" else None
    return inner[1][0] if inner and inner[0] == "det" else None


def _risks(e: Expr) -> Iterator[Risk]:
    if e.written is None:
        return
    if e.spelling and e.spelling[0] in _DEFINITE:
        yield Risk(e, e.spelling[1][0], DOMAINS["log"])
    elif _matrix_in_log(e) is not None:
        yield Risk(e, e.spelling[1][0], DOMAINS["log"])  # type: ignore[index]
    elif e.op != "apply" or e.written[2] or e.spelling:
        return
    elif e.attr in DOMAINS and e.attr != "root":
        yield Risk(e, e.args[0], DOMAINS[e.attr])
    elif domain := OPS[e.attr].domain:
        weights = e.args[0].value if len(e.args) > 1 and isinstance(e.args[0], Constant) else 1
        yield Risk(e, e.args[-1] if np.all(weights) else where(weights != 0, e.args[-1], 1), domain)  # 0 log y is 0
    elif e.attr in _DIVISIONS and (e.args[1].op != "number" or e.args[1].attr == 0):
        yield Risk(e, e.args[1], None)
    elif e.attr == "pow" and not (e.args[1].op == "number" and e.args[1].attr >= 0 and e.args[1].attr % 1 == 0):
        p: Any = e.args[1].attr if e.args[1].op == "number" else getattr(e.args[1], "value", None)
        known = p is not None and (e.args[1].op == "number" or isinstance(e.args[1], Constant))
        if not known or np.any(p % 1):
            yield Risk(e, e.args[0], (0, np.inf, not known or bool(np.all(p >= 0))))
        elif np.all(p < 0):
            yield Risk(e, e.args[0], None)


class Domains:
    def __init__(self, problem: Formulation) -> None:
        self.problem, self._roots = problem, problem.rows
        self._conditions = [b.constraint.condition for b in problem.bounds] + [c.condition for c in problem.constraints]

    @cached_property
    def _uses(self) -> dict[Expr, tuple[int, frozenset[tuple[Expr, bool]]]]:
        """For each part, how much of it is surely used, and the conditions that hold wherever it is."""
        uses = dict.fromkeys(self._roots, (ALL, frozenset[tuple[Expr, bool]]()))
        for e in reversed(walk(self._roots)):
            share, given = uses[e]
            if None in e.shape or not e.size or (e.op == "apply" and e.attr in ("select", "lt", "le", "eq")):
                share = NONE
            elif (e.op in ("view", "take") and e.size != e.args[0].size) or e.op == "take":
                share = min(share, SOME)
            elif e.op == "concatenate" and share == SOME:
                share = NONE
            for k, arg in enumerate(e.args):
                own = given | {(e.args[0], k == 1)} if k and (e.op, e.attr) == ("apply", "select") else given
                uses[arg] = (max(share, uses[arg][0]), own & uses[arg][1]) if arg in uses else (share, own)
        return uses

    def _is_certain(self, risk: Risk, never: Any) -> bool:
        if not np.any(never) or None in risk.e.shape or not risk.e.size:
            return False
        share = self._uses[risk.e][0]
        return share == ALL or (share == SOME and bool(np.all(never)))

    def refuse_impossible(self) -> bool:
        """Raise for what no point and no value of a parameter can define. It must take next to no time.

        Returns whether any operand has limits, so that other indices could pick an entry that lies outside them.
        """
        by_line: dict[Any, list[Risk]] = {}
        for e in parts_of(self._roots):
            if e.written and (e.spelling or e.attr not in _NEVER_REFUSED):
                by_line.setdefault((e.written, e.attr), []).extend(_risks(e))
        risks = [risk for own in by_line.values() for risk in sorted(own, key=lambda risk: risk.e.depth)[:TRIPS]]
        limited = set(named(risk.operand for risk in risks if risk.limits))
        shallow = [c for c in self._conditions if c.depth <= DEEPEST][: CONSTRAINTS if limited else 0]
        ranges = Ranges(self.problem.variables, values=False)
        ranges = ranges.given((c, True) for c in shallow if not limited.isdisjoint(named([c])))
        for risk in sorted(risks, key=lambda risk: (risk.e.depth, risk.e.written)):
            _, never, x = risk.judged(ranges)
            if self._is_certain(risk, never):
                raise ModelError(_message(risk, never, x, certain=True), place_of(risk.e))
        return any(risk.limits for risk in risks)

    def _doubtful(self) -> Iterator[tuple[Risk, Any, Any, Interval]]:
        plain = Ranges(self.problem.variables, values=True).given((c, True) for c in self._conditions)
        guarded = plain.given((apply("lt", *c.condition.args), True) for c in self.problem.guards)
        for risk in (risk for e in walk(self._roots) for risk in _risks(e)):
            ranges = guarded if risk.limits else plain
            (may, never, x), given = risk.judged(ranges), self._uses[risk.e][1]
            if np.any(may) and given:
                may, never, x = risk.judged(ranges.given(given))
                # No range can leave out just a zero, and none tells rows apart: such a branch is taken on trust.
                if (risk.limits is None or risk.e.free) and set(named(c for c, _ in given)) & set(
                    named([risk.operand])
                ):
                    continue
            enough = [] if risk.matrix is None else [linalg.pivots(risk.matrix), _pivots(risk)]
            if np.any(may) and not any(np.all(ranges[in_all_rows(x)].low > 0) for x in enough):
                yield risk, may, never, x

    def faults(self) -> Iterator[tuple[str, str, Place | None]]:
        """The kind, message and place for each operation in the source, however often a loop repeats it."""
        seen = set[Any]()
        for risk, may, never, x in self._doubtful():
            certain = self._is_certain(risk, never)
            key = certain, risk.e.written, risk.e.attr, tuple(named([risk.operand])[:1])
            if key not in seen:
                seen.add(key)
                message = _message(risk, never if certain else may, x, certain)
                yield "undefined" if certain else "domain", message, place_of(risk.e)

    def guards(self) -> Sequence[tuple[Expr, str]]:
        """Conditions, with names, for what is in doubt. A division and what is in a branch have none.

        They keep no margin, which could hold a solution. No method accepts the edge of an open domain, as the cost is
        not finite there.
        """
        guards, unknown = [], set(self.problem.variables)
        for risk, _, _, span in self._doubtful():
            if risk.poles and np.any(span.high <= 0):  # it is meant to lie between two of them
                continue
            if risk.limits and not self._uses[risk.e][1] and not unknown.isdisjoint(named([risk.operand])):
                first, last, _ = risk.limits
                x = in_all_rows(_pivots(risk) if risk.definite or _is_symmetric(risk.matrix) else risk.operand)
                name = f"domain of {brief(risk.e, 60)}"
                guards += [(x >= first, name), *([(x <= last, name)] if last < np.inf else [])]
        return guards


def _pivots(risk: Risk) -> Expr:
    """What is positive in the domain of a symmetric matrix. Its determinant will not do, as that may be out of range.

    One whose determinant is positive already stays as it is: negative definite, or indefinite.
    """
    assert risk.matrix is not None
    pivots = linalg.pivots(risk.matrix)
    if risk.definite:
        return pivots
    positive, negative = (Sum(side, -1, keepdims=True) == pivots.shape[-1] for side in (pivots > 0, pivots < 0))
    return where(positive | ~(risk.e[..., None] > -np.inf), pivots, where(negative, -pivots, 1))


def _is_symmetric(matrix: Expr | None) -> bool:
    """At an arbitrary point. It cannot be told if a parameter has no value yet."""
    if matrix is None or any(x.value is None and not isinstance(x, Symbol) for x in named([matrix])):
        return False
    rng = np.random.default_rng(0)
    value = value_of(
        in_all_rows(matrix), {x: rng.uniform(1, 2, x.shape) for x in named([matrix]) if isinstance(x, Symbol)}
    )
    return np.allclose(value, value.swapaxes(-1, -2), rtol=1e-9, atol=0)


def _message(risk: Risk, faulty: Any, x: Interval, certain: bool) -> str:
    low, high, faulty = np.broadcast_arrays(x.low, x.high, faulty)
    at = np.unravel_index(faulty.argmax(), faulty.shape)
    entry = f" at entry {list(map(int, at))}" if not faulty.all() else ""
    span = f"{'its diagonal' if risk.definite else 'that'} lies in [{low[at]:.6g}, {high[at]:.6g}]{entry}"
    if certain:
        return f"{brief(risk.e)} can never be defined: it needs {risk.need()}, but {span}"
    advice = "Keep it from zero with a bound" if risk.limits is None else "Add a bound, or use guard_domains()"
    return f"{brief(risk.e)} needs {risk.need()}, but {span}. {advice}"
