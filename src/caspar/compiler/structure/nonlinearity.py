"""What kinds of function a least-squares model applies to its unknowns. That says which traps it can hold."""

from __future__ import annotations

from typing import NamedTuple

from caspar.compiler.structure.families import assumed_size
from caspar.compiler.structure.squares import LeastSquares
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import OPS, Node
from caspar.ir.stages import factorising, sources, stages

LINEAR = {"read", "add", "sub", "neg", "opaque"}
#: Operations whose slopes die out exponentially.
EXPONENTIAL = {"exp", "expm1", "logistic", "logaddexp", "cosh", "tanh", "erf"}
#: Those that level off as a power does count up to so many unknowns. Among more, some always do, as far points do in
#: bundle adjustment, and hold up no others.
RATIONAL, FEW_UNKNOWNS = {"div", "reciprocal", "pow", "atan"}, 100


class Nonlinearity(NamedTuple):
    #: Without any, the cost is convex.
    any: bool
    #: Whether the model can level off, which makes plateaus.
    saturates: bool
    #: Whether it levels off as a power does, so that an unknown may recede to infinity.
    recedes: bool
    robust: bool

    @staticmethod
    def of(problem: LeastSquares) -> Nonlinearity:
        residuals = [r for term in problem.terms for r in term.residuals]
        roots = residuals + [x for stage in stages(sources(residuals)) for rule in stage.rules for x in rule.values]
        moves = problem.model.mover(roots)

        def is_linear(x: Node) -> bool:
            if x.op == "mul":
                return not all(map(moves, x.args))
            return not moves(x.args[x.op == "div"]) if x.op in ("div", "select") else x.op in LINEAR

        applied = [x for x in walk.nodes(roots) if moves(x) and not is_linear(x)]
        ops = {"exp" if x.op == "pow" and moves(x.args[1]) else x.op for x in applied}
        ops |= {"div"} if factorising(sources(residuals)) else set()
        plain = sum(assumed_size(x) for x in problem.variables if not x.manifold)
        entries = [OPS[op] for op in ops if op in OPS]
        rational = not ops.isdisjoint(RATIONAL) or any(op.recedes for op in entries)
        exponential = not ops.isdisjoint(EXPONENTIAL) or any(op.depth for op in entries) or "jet" in ops
        levels_off = exponential or (rational and plain <= FEW_UNKNOWNS)
        robust = any(x.op == "robust" for x in walk.nodes(term.cost for term in problem.terms))
        return Nonlinearity(bool(ops), plain > 0 and levels_off, rational, robust)
