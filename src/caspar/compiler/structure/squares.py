"""Recognise an objective as ½ Σ ‖r‖², perhaps through losses, and split it into terms."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from caspar.compiler.lower.retractions import any_staged
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.known_values import is_negative
from caspar.errors import ModelError
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.integers import flatten
from caspar.ir.scalar.like_terms import collect
from caspar.ir.scalar.node import ONE, Node, const, make, select, sqrt, total
from caspar.ir.stages import Loop, Rule, Stage, finish, is_single, reads, row_count, runtime_size, sources

#: Rows assumed where a parameter sets their number.
ASSUMED_ROWS = 20_000
T = TypeVar("T")
Weighted = list[tuple[Node, Node]]  # (value, its factor)


@dataclass(frozen=True, eq=False)
class Term:
    """One template over many rows.

    A loss ρ weighs the residuals by √ρ', which is not differentiated; so the gradient of `cost` is exactly Jᵀr.
    `magnitude` is the squared size of the numbers whose differences the residuals are, and so of their rounding.
    """

    loops: tuple[Loop, ...]
    cost: Node
    magnitude: Node
    residuals: tuple[Node, ...]

    @staticmethod
    def of_squares(loops: tuple[Loop, ...], residuals: Sequence[Node]) -> Term:
        squares = total(r**2 for r in residuals) * ONE
        return Term(loops, 0.5 * squares, squares, tuple(residuals))

    @property
    def roots(self) -> list[Node]:
        return [self.cost, self.magnitude, *self.residuals]


class NotLeastSquares(ModelError):
    pass


class LeastSquares:
    """An objective as `terms` plus `constant`, a stage with one entry that no unknown affects."""

    def __init__(self, model: LoweredProblem, objective: Node, penalties: Sequence[Term] = ()) -> None:
        self.model, self.variables, self.unknown, self._mover = model, model.variables, model.unknown, model.mover
        self._pieces: dict[tuple[Loop, ...], list[tuple[Node, Weighted]]] = {}
        self._constants: list[Rule] = []
        #: For a residual under a loss: s, ρ(s), and its own part of s.
        self.losses: dict[Node, tuple[Node, Node, Node]] = {}
        self._add((), objective, ONE)
        #: Those of the terms that stand for constraints.
        self.penalties = penalties
        #: Whether an outer loop or a check in the same program reads the unknowns, which must then lie end to end too.
        self.needs_point = bool(penalties)
        #: Whether an outer loop graduates some of the losses. The method sets it.
        self.graduated = False
        self.terms = [*(self._term(loops, pieces) for loops, pieces in self._pieces.items()), *penalties]
        (self.constant,) = finish([Stage(runtime_size(1), self._constants)])
        #: Whether residuals are joined by stages, such as a long sum, so that a row's unknowns are not its own few.
        self.staged = any(isinstance(x, Stage) for term in self.terms for x in sources(term.roots))
        #: Whether the unknowns themselves move by stages, which joins the rows too.
        self.moves_by_stages = any_staged(self.variables)
        self.staged |= self.moves_by_stages

    @property
    def width(self) -> float:
        """The most unknowns that one row of a repeated term reads."""
        widths = (sum(x.value in self.unknown for x in reads(term.residuals)) for term in self.terms if term.loops)
        return math.inf if self.staged else max(widths, default=0)

    @property
    def residual_count(self) -> int:
        return sum(rows_of(term.loops) * len(term.residuals) for term in self.terms)

    def residual_stage(self) -> Stage:
        start, rules = const(0), []
        for term in self.terms:
            row = flatten([loop.index for loop in term.loops], [loop.index.value or loop.count for loop in term.loops])
            indices = tuple(start + row * len(term.residuals) + k for k in range(len(term.residuals)))
            rules.append(Rule(term.loops, indices, term.residuals, term.loops))
            start += row_count(term.loops) * len(term.residuals)
        return Stage(start, rules, tiled=True)

    def cost_stage(self) -> Stage:
        return Stage(runtime_size(1), [Rule.of(term.loops, [(const(0), term.cost)]) for term in self.terms])

    def split(self, term: Term, key: Callable[[list[Node]], Hashable]) -> list[Term]:
        """A term as several, in each of which the squares' residuals have the same key."""
        if term in self.penalties:
            return [Term.of_squares(term.loops, own) for own in _grouped(term.residuals, lambda r: key([r]))]
        groups = _grouped(self._pieces[term.loops], lambda piece: key([r for r, _ in piece[1]]))
        return [self._term(term.loops, pieces) for pieces in groups]

    def _add(self, loops: tuple[Loop, ...], value: Node, weight: Node) -> None:
        (value,) = collect([value])
        moves = self._mover([value])
        for part, factor in summands(value, weight, moves):
            stage = part.value if part.op == "read" else None
            if not moves(part):
                self._constants.append(Rule.of(loops, [(const(0), factor * part)]))
            elif isinstance(stage, Stage) and not loops and _is_one_sum(stage):
                for rule in stage.rules:
                    self._add(rule.loops, total(rule.values), factor)
            elif (residuals := self._residuals(part, factor, moves)) is not None:
                self._pieces.setdefault(loops, []).append((factor * part, residuals))
            else:
                raise NotLeastSquares(
                    'method="lm" needs a sum of squares with weights that are not negative. Write the objective as '
                    "caspar.least_squares(r, loss=...) or as a sum of r**2, or choose another method"
                )

    def _residuals(self, value: Node, weight: Node, moves: Callable[[Node], bool]) -> Weighted | None:
        """Residuals whose half squares add up to weight · value."""
        if is_negative(weight):
            return None
        if value.op != "robust":
            root = self._root(value, moves)
            return None if root is None else [(root, sqrt(2 * weight))]
        s, rho = value.args
        if any(x.op == "read" and moves(x) for x in walk.nodes([rho], {s})):
            return None  # the loss has unknowns of its own
        slope = make("freeze", derive.derivative(rho, s))
        squares = [(x, factor) for x, factor in summands(s, ONE, moves) if moves(x)]
        parts = [self._residuals(x, weight * factor * slope, moves) for x, factor in squares]
        for (x, factor), part in zip(squares, parts):
            self.losses |= {w * r: (s, rho, factor * x) for r, w in part or []}
        return None if None in parts else [pair for part in parts for pair in part or []]

    def _root(self, x: Node, moves: Callable[[Node], bool]) -> Node | None:
        """Something whose square is x, if x is plainly a square."""
        if not moves(x):
            return None if is_negative(x) else sqrt(x)
        if x.op == "square":
            return x.args[0]
        if x.op == "pow" and x.args[1].op == "const":
            base, power = x.args[0], x.args[1].value
            if power % 2 == 0 or (power > 2 and base.op in ("abs", "root", "hypot")):
                return base ** (power / 2)
            return None if power < 1 or (root := self._root(base, moves)) is None else abs(root) ** power
        if x.op in ("mul", "div", "select"):
            a, b = (self._root(arg, moves) for arg in x.args[-2:])
            return None if a is None or b is None else select(x.args[0], a, b) if x.op == "select" else make(x.op, a, b)
        if x.op == "add":
            parts = [(part, ONE) for part in x.args]
        elif x.op == "read" and isinstance(x.value, Stage) and not any(rule.direction for rule in x.value.rules):
            parts = [(value, ONE) for rule in x.value.rules for value in rule.values]
            moves = self._mover(value for value, _ in parts)
        else:
            return None
        squares = (self._residuals(*pair, moves) for part in parts for pair in summands(*part, moves))
        return None if None in squares else make("root", x)

    def _term(self, loops: tuple[Loop, ...], pieces: list[tuple[Node, Weighted]]) -> Term:
        weighted = [pair for _, group in pieces for pair in group]
        moves = self._mover(r for r, _ in weighted)
        sizes = (w * total(abs(factor * part) for part, factor in summands(r, ONE, moves)) for r, w in weighted)
        cost, magnitude = total(cost for cost, _ in pieces), total(size**2 for size in sizes)
        return Term(loops, cost * ONE, magnitude * ONE, tuple(w * r for r, w in weighted))


def rows_of(loops: Sequence[Loop]) -> int:
    return math.prod(ASSUMED_ROWS if loop.index.value is None else loop.index.value for loop in loops)


def data_size(residual: Node, moves: Callable[[Node], bool]) -> Node:
    """The size of a residual's summands that no unknown affects."""
    return total(abs(factor * part) for part, factor in summands(residual, ONE, moves) if not moves(part)) * ONE


def _grouped(items: Sequence[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _is_one_sum(stage: Stage) -> bool:
    return stage.combine == "add" and is_single(stage.size) and not any(rule.direction for rule in stage.rules)


def summands(value: Node, weight: Node, moves: Callable[[Node], bool]) -> Weighted:
    """weight · value as a list of (part, factor), where no factor moves."""
    found, pending, opened = [], [(value, weight)], set()
    while pending:
        x, factor = pending.pop()
        still = [arg for arg in x.args if not moves(arg)]
        if not moves(x) or x in opened:  # opening a shared part again and again could take exponential time
            found.append((x, factor))
            continue
        if x.op in ("add", "sub"):
            opened.add(x)
            pending += [(x.args[1], factor if x.op == "add" else -factor), (x.args[0], factor)]
        elif x.op in ("neg", "opaque"):
            pending.append((x.args[0], -factor if x.op == "neg" else factor))
        elif x.op == "mul" and still:
            pending.append((x.args[x.args[0] is still[0]], factor * still[0]))
        elif x.op == "div" and not moves(x.args[1]):
            pending.append((x.args[0], factor / x.args[1]))
        else:
            found.append((x, factor))
    return found
