"""The fields of SciPy's results, each worked out from the model at the point that a solve has reached."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from operator import eq, ge, le
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import OptimizeResult
from scipy.sparse.linalg import LinearOperator, lsqr

from caspar.api.result import Result, Step
from caspar.compiler.lower.values import value_of, values_of
from caspar.model.expr import Constant, Expr
from caspar.model.symbols import Symbol
from caspar.model.traversal import replace, walk
from caspar.model.vectorize import vmap
from caspar.scipy.tracing import ConstraintRows

#: The edges of a final simplex, relative to the unknowns.
EDGE = 1e-8
#: Dense matrices are cheap up to so many unknowns, and so many unknowns times numbers in the data.
MANY_UNKNOWNS, MUCH_WORK = 300, 10**7


class OnDemand(OptimizeResult):
    """A result with more fields, which are worked out when they are first read. A copy has only those."""

    def defer(self, names: Sequence[str], find: Callable[[str], Any]) -> None:
        self.__dict__.update(_deferred=names, _find=find)

    def __missing__(self, name: str) -> Any:
        if name not in self._deferred:
            raise KeyError(name)
        return self.setdefault(name, self._find(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._deferred

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __reduce__(self) -> tuple[Any, ...]:
        return OptimizeResult, (dict(self),)


class InverseHessian(LinearOperator):
    """It is worked out at its first use. Where the Hessian is singular it is NaN."""

    def __init__(self, cost: Expr, x: Symbol, point: np.ndarray) -> None:
        super().__init__(float, (x.size, x.size))
        self._cost, self._x, self._point = cost, x, point

    @cached_property
    def _dense(self) -> np.ndarray:
        try:
            return np.linalg.inv(value_of(self._cost.hessian(self._x), {self._x: self._point}))
        except np.linalg.LinAlgError:
            return np.full(self.shape, np.nan)

    def todense(self) -> np.ndarray:
        return self._dense.copy()

    def _matmat(self, columns: np.ndarray) -> np.ndarray:
        return self._dense @ columns

    def _adjoint(self) -> InverseHessian:
        return self


class Fields:
    """Its properties have SciPy's names and signs."""

    def __init__(
        self, method: str, cost: Expr, x: Symbol, bounds: Any, rows: Sequence[ConstraintRows], step: Step
    ) -> None:
        self._method, self._cost, self._x, self._rows, self._step, self._point = method, cost, x, rows, step, step.x
        self._bounded = bounds[0] is not None
        self._lower, self._upper = map(np.asarray, bounds if self._bounded else (-np.inf, np.inf))
        self.has_inequalities = self._bounded or any(c.conditions.keys() - {eq} for c in rows)
        self.nonlinear = [c.matrix is None for c in rows] + [False] * self._bounded

    def are_cheap(self) -> bool:
        formulas = [self._cost, *(c.value for c in self._rows)]
        data = sum(e.size for e in walk(formulas) if isinstance(e, Constant))
        return self._x.size <= MANY_UNKNOWNS and self._x.size * data <= MUCH_WORK

    @cached_property
    def grad(self) -> np.ndarray:
        return self._step[self._cost.grad(self._x)]

    @cached_property
    def jac(self) -> Any:
        """To trust-constr, it is that of each constraint, and last that of the bounds."""
        if self._method != "trust-constr":
            return self.grad
        found = [self._step[c.value.jacobian(self._x)] if c.matrix is None else c.matrix for c in self._rows]
        eye = sparse.eye_array if any(map(sparse.issparse, found)) else np.eye
        return [*found, eye(self._x.size)] if self._bounded else found

    @cached_property
    def hess(self) -> np.ndarray:
        return self._step[self._cost.hessian(self._x)]

    @property
    def hess_inv(self) -> Any:
        inverse = InverseHessian(self._cost, self._x, self._point.copy())
        return inverse if self._method == "l-bfgs-b" else inverse.todense()

    @property
    def direc(self) -> np.ndarray:
        """The Hessian's eigenvectors, which are conjugate directions."""
        return np.linalg.eigh(self.hess)[1].T if np.isfinite(self.hess).all() else self.hess * np.nan

    @property
    def final_simplex(self) -> tuple[np.ndarray, np.ndarray]:
        """The point, and then its neighbour along each axis, by their costs."""
        x, size = self._point, EDGE * (1 + abs(self._point))
        vertices = np.clip(x + np.diag(np.where(x + size <= self._upper, size, -size)), self._lower, self._upper)
        costs = vmap(lambda vertex: replace([self._cost], {self._x: vertex})[0])(Constant(vertices))
        order = np.argsort(values := value_of(costs, {}))
        return np.vstack([x, vertices[order]]), np.r_[self._step.cost, values[order]]

    @property
    def multipliers(self) -> np.ndarray:
        """m in cost - m·c, for each c = 0 and then each c ≥ 0.

        SLSQP splits a constraint that has both kinds of rows, and puts its inequalities last.
        """
        mixed_last = sorted(self._rows, key=lambda c: eq in c.conditions)
        found = [-self._multiplier(c, eq) for c in self._rows if eq in c.conditions]
        for c, relation in product(mixed_last, (ge, le)):
            own = np.zeros(c.value.size)  # a limit that always holds has no condition
            if relation in c.conditions:
                own[c.conditions[relation][1]] = (1 if relation is le else -1) * self._multiplier(c, relation)
            found.append(own[c.inequalities[relation]])
        return np.concatenate([[], *found])

    def _multiplier(self, c: ConstraintRows, relation: Any) -> np.ndarray:
        assert isinstance(self._step, Result)
        return self._step.multiplier(c.conditions[relation][0])

    @cached_property
    def constr(self) -> list[np.ndarray]:
        values = values_of([c.value for c in self._rows], {self._x: self._point}) if self._rows else []
        return [*values, self._point.copy()] if self._bounded else values

    @cached_property
    def _of_rows(self) -> list[np.ndarray]:
        """A solve has multipliers only at its end. Until then, they are those that minimise ‖g + Jᵀv‖² + ‖s∘v‖²."""
        if self._rows and not isinstance(self._step, Result):
            ends = [(c.lower, c.upper) for c in self._rows] + [(self._lower, self._upper)]
            slack = np.concatenate([np.minimum(y - low, high - y) for y, (low, high) in zip(self.constr, ends)])
            columns = sparse.vstack([*map(sparse.csr_array, self.jac)]).T @ sparse.diags_array(1.0 * (slack < np.inf))
            matrix = sparse.vstack([columns, sparse.diags_array(np.where(slack < np.inf, slack.clip(0), 0.0))])
            v = lsqr(matrix, np.r_[-self.grad, np.zeros(len(slack))], atol=1e-12, btol=1e-12)[0]
            return np.split(v, np.cumsum([c.value.size for c in self._rows]))[:-1]
        found = [np.zeros(c.value.size) for c in self._rows]
        for c, v in zip(self._rows, found):
            for relation, (_, used) in c.conditions.items():
                v[used] += self._multiplier(c, relation)
        return found

    @cached_property
    def _unbalanced(self) -> np.ndarray:
        """What the constraints leave of the gradient."""
        lagrangian = self._cost + sum((v * c.value).sum() for c, v in zip(self._rows, self._of_rows))
        return self._step[lagrangian.grad(self._x)]

    @cached_property
    def _of_bounds(self) -> np.ndarray:
        slack = np.where(self._unbalanced > 0, self._point - self._lower, self._upper - self._point)
        return -self._unbalanced / (1 + slack**2)

    @property
    def v(self) -> list[np.ndarray]:
        """v in cost + v·c, for each constraint and last for the bounds."""
        return [*self._of_rows, self._of_bounds] if self._bounded else self._of_rows

    @property
    def lagrangian_grad(self) -> np.ndarray:
        return self._unbalanced + self._of_bounds

    @property
    def optimality(self) -> float:
        return abs(self.lagrangian_grad).max()
