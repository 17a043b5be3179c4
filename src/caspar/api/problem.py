"""`Problem`: an objective and its unknowns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from caspar.api.options import checked_options
from caspar.api.result import Result
from caspar.api.solver import Solver
from caspar.errors import ModelError
from caspar.model.constraints import Constraint, comparisons
from caspar.model.elementwise import maximum
from caspar.model.expr import Expr, Wrapper, asexpr, shallow_state
from caspar.model.symbols import Symbol, named
from caspar.terms.bounds import formulate


class Problem:
    """Minimise a scalar objective, or with `maximize` maximise it, subject to constraints.

    `variables` defaults to every Symbol in the problem, in order of creation. With a list, other symbols act as
    parameters.
    """

    def __init__(
        self, objective: Any, constraints: Iterable[Any] = (), variables: Any = None, *, maximize: bool = False
    ) -> None:
        cost = asexpr(objective)
        if any(n != 1 for n in cost.shape):
            raise ModelError(f"The objective must be one number, not of shape {cost.shape}. Use least_squares or Sum")
        if cost.free:
            raise ModelError("The objective belongs to one row of a vmap, and was used outside it")
        self._objective = cost.reshape(()) if cost.ndim else cost
        self._sign = -1 if maximize else 1
        self._variables = None if variables is None else _symbols(variables)
        self._constraints: list[Constraint] = []
        self._latest: tuple[Any, Solver] | None = None
        for constraint in [constraints] if isinstance(constraints, Expr) else constraints:
            self.add_constraint(constraint)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_latest": None}  # compiled code belongs to one process
        return shallow_state(state, [self._objective, *self.constraints])

    @property
    def objective(self) -> Expr:
        """What is minimised or maximised, penalties included."""
        return self._objective

    @property
    def maximize(self) -> bool:
        return self._sign < 0

    @property
    def variables(self) -> list[Symbol]:
        if self._variables is not None:
            return list(self._variables)
        return [x for x in named([self._objective, *self.constraints]) if isinstance(x, Symbol)]

    @property
    def constraints(self) -> list[Expr]:
        """The exact constraints' conditions."""
        return [constraint.condition for constraint in self._constraints]

    def add_constraint(self, condition: Any, name: str | Iterable[str] | None = None, weight: Any = None) -> Any:
        """Require a condition with <=, >= or ==, and return it. With a weight, add weight · Σ violation² instead.

        `name` is for messages and `multiplier`. A list names each entry, for messages.
        """
        name = name if name is None or isinstance(name, str) else tuple(name)
        for constraint in [Constraint(part, name) for part in comparisons(condition)]:
            if isinstance(name, tuple) and len(name) != constraint.condition.size:
                raise ModelError(f"{len(name)} names do not fit a constraint of shape {constraint.condition.shape}")
            if weight is None:
                self._constraints.append(constraint)
            else:
                violation = constraint.gap if constraint.equality else maximum(constraint.gap, 0)
                penalty = (weight * violation**2).sum()
                self._objective += -penalty if self.maximize else penalty
        self._latest = None
        return condition

    def compile(
        self,
        target: str = "auto",
        device: int | str = 0,
        dtype: Any = "float64",
        method: str = "auto",
        options: Mapping[str, Any] | None = None,
    ) -> Solver:
        """A solver for this problem, on "cpu", "cuda", "numpy" or, by hardware and size, "auto"."""
        problem = formulate(-self._objective if self.maximize else self._objective, self.variables, self._constraints)
        problem.sign = self._sign
        return Solver(problem, target, device, dtype, method, options)

    def solve(
        self,
        x0: Any = None,
        *,
        target: str = "auto",
        device: int | str = 0,
        dtype: Any = "float64",
        method: str | None = "auto",
        options: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> Result:
        """`compile`, then `Solver.solve`, with the arguments of both. The latest solver is kept for the next call."""
        settings, latest = (target, device, dtype, method or "auto", checked_options(options)), self._latest
        if latest is None or latest[0] != settings:
            latest = self._latest = settings, self.compile(*settings)
        return latest[1].solve(x0, **arguments)


OptimizationProblem = Problem


def _symbols(variables: Any) -> list[Symbol]:
    listed = [variables] if isinstance(variables, Expr | Wrapper) else list(variables)
    symbols: list[Any] = [x.data if isinstance(x, Wrapper) else x for x in listed]
    for x in symbols:
        if not isinstance(x, Symbol):
            raise ModelError(f"`variables` must list whole Symbols; got {x!r}. To hold some entries, use fixed=...")
    return list(dict.fromkeys(symbols))
