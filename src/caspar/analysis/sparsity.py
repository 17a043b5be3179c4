"""`sparsity`: which derivatives of an expression can be other than zero."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from caspar.compiler.autodiff.stages import Derivatives
from caspar.compiler.lower.lowering import Lowering
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.ir.scalar.node import building
from caspar.model.axis import Axis
from caspar.model.calculus import perturbed
from caspar.model.elimination import numbers
from caspar.model.expr import Expr, apply, asexpr
from caspar.model.reductions import Sum
from caspar.model.shaping import spread
from caspar.model.steps import columns_of, moved_by
from caspar.model.symbols import Offset, Parameter, Symbol
from caspar.model.traversal import replace

#: Up to so many rows, a matrix's elimination is followed entry by entry, which takes n³ memory.
FOLLOWED = 32


@building()
def sparsity(e: Any, x: Any, order: int = 1) -> Any:
    """A boolean SciPy sparse array over the flattened entries (the tangent's, on a manifold), covering every branch.

    Order 1 is the Jacobian's pattern, e.size × x.size. Order 2 is the union of the patterns of the Hessians of e's
    entries, x.size × x.size. Only parameters that index, or that set a row count, need values.
    """
    if order not in (1, 2):
        raise ModelError(f"sparsity has order 1 (the Jacobian) or 2 (the Hessian); got {order!r}")
    moved, step = perturbed(asexpr(e), x)
    pattern = _pattern([moved], step, Data({}), order).tocsr()
    pattern.sort_indices()
    return pattern


@building()
def pattern_of(
    expressions: Sequence[Expr], variables: Sequence[Symbol], values: Mapping[Any, Any], order: int = 1
) -> Any:
    """The same, by a step of all variables."""
    columns = columns_of(variables)
    step = Offset("step", (Axis(sum(own.size for own in columns.values())),))
    return _pattern(replace(expressions, moved_by(step, columns)), step, Data(values), order)


class _Coupling(Lowering):
    """A function of a large matrix is replaced by one in which each entry depends on all of the matrix."""

    def _by_entries(self, e: Expr) -> Expr:
        a, anything = e.args[0], Parameter("anything", ())
        if a.shape[-1] <= FOLLOWED:
            return super()._by_entries(e)
        k = numbers(a.shape[-1])
        is_read = k <= k[:, None] if e.op == "cholesky" else True
        whole = apply("exp", anything * Sum(apply("select", is_read, a, 0), (-2, -1)) + anything)
        if e.op == "logdet":
            return whole
        columns = Sum(e.args[1], -2, keepdims=True) + anything if e.op == "solve" else 1
        return spread(apply("select", is_read, whole[..., None, None] * columns, 0), e.axes)


def _pattern(moved: Sequence[Expr], step: Offset, data: Data, order: int) -> Any:
    from caspar.compiler.autodiff.patterns import Patterns  # SciPy is slow to import

    lowering = _Coupling(entrywise=True)
    target = lowering.stage(moved)
    data.check_sizes(lowering.equal_sizes)
    patterns = Patterns(target, Derivatives(lowering.source(step), step.size), data)
    return patterns.jacobian() if order == 1 else patterns.hessian()
