"""`Problem`: an objective and its unknowns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from caspar.api.arguments import read_inputs
from caspar.api.defaults import Defaults
from caspar.api.growing import solver_type
from caspar.api.result import Result
from caspar.api.settings import checked_options
from caspar.api.solver import Solver
from caspar.compiler.bounds import Bounds, formulate
from caspar.compiler.sizing import Sized, renamed
from caspar.errors import ModelError, naming_shortages
from caspar.model.constraints import Constraint, Formulation, comparisons
from caspar.model.expr import Expr, Wrapper, asexpr
from caspar.model.listing import Listing
from caspar.model.symbols import Auxiliary, Symbol, named
from caspar.model.traversal import shallow_state

if TYPE_CHECKING:
    from caspar.analysis.checks import Finding
    from caspar.analysis.conflicts import Conflict
    from caspar.analysis.gradient_check import GradientCheck
    from caspar.analysis.term_gradients import TermGradients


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
        self._guards: set[Constraint] = set()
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
        """The unknowns, in the order in which `Result.x` lists them."""
        found = [x for x in named([self._objective, *self.constraints]) if isinstance(x, Symbol)]
        own = [x for x in (found if self._variables is None else self._variables) if not isinstance(x, Auxiliary)]
        return Listing([*own, *(x for x in found if isinstance(x, Auxiliary))], "Pass variables=... to Problem")

    @property
    def constraints(self) -> list[Expr]:
        """The exact constraints' conditions."""
        return Listing((c.condition for c in self._constraints), "Use add_constraint, or make a new Problem")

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
                penalty = constraint.penalty(weight)
                self._objective += -penalty if self.maximize else penalty
        self._latest = None
        return condition

    def compile(
        self,
        target: str | None = None,
        device: int | str | None = None,
        dtype: Any = None,
        method: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Solver:
        """A solver for this problem, on "cpu", "cuda", "webgpu", "numpy" or, by hardware and size, "auto".

        What is left out comes from the environment or `caspar.yaml`, or else is "auto", 0, "float64" and "auto".
        """
        problem, defaults = self._formulation(), Defaults()
        target, device, dtype, method = defaults.under(target=target, device=device, dtype=dtype, method=method)
        given = checked_options(options)
        options = defaults.options() | given
        return solver_type(problem)(problem, target, device, dtype, method, options, defaults.solve_arguments(), given)

    def _formulation(self) -> Formulation:
        problem = formulate(-self._objective if self.maximize else self._objective, self.variables, self._constraints)
        problem.sign, problem.guards = self._sign, [c for c in self._constraints if c in self._guards]
        return problem

    def _at_start(self, x0: Any, params: Any, inside: bool = True) -> tuple[Formulation, dict[Any, Any]]:
        """The problem at the sizes of a start, and the values of all its arrays there."""
        inputs = read_inputs(problem := self._formulation(), x0, params, None, None, batch=False)
        if problem.growing:
            sized = Sized(problem, inputs.start)
            problem, inputs.start = sized.problem, renamed(inputs.start, sized.twins)
        start = Bounds(problem).inside(inputs.start, inputs.parameters) if inside else inputs.start
        return problem, inputs.parameters | start

    def solve(
        self,
        x0: Any = None,
        *,
        target: str | None = None,
        device: int | str | None = None,
        dtype: Any = None,
        method: str | None = None,
        options: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> Result:
        """`compile`, then `Solver.solve`, with the arguments of both. The latest solver is kept for the next call."""
        settings, latest = (target, device, dtype, method, checked_options(options)), self._latest
        if latest is None or latest[0] != settings:
            latest = self._latest = settings, self.compile(*settings)
        return latest[1].solve(x0, **arguments)

    @naming_shortages
    def check(self, x0: Any = None, *, params: Any = None) -> list[Finding]:
        """What looks wrong, each with its `kind`, `message` and `location`. Nothing is compiled."""
        from caspar.analysis.checks import findings

        problem = self._formulation()
        valueless = params is None and any(x.value is None for x in problem.parameters)
        return findings(problem, None) if valueless and not problem.growing else findings(*self._at_start(x0, params))

    def guard_domains(self) -> Problem:
        """A copy with the constraints that keep each log, sqrt, power and logdet defined, where that is in doubt."""
        from caspar.analysis.domains import Domains

        guarded = Problem(self._objective, variables=self._variables, maximize=self.maximize)
        guarded._constraints = list(self._constraints)
        for condition, name in Domains(self._formulation()).guards():
            guarded.add_constraint(condition, name)
        guarded._guards = self._guards | set(guarded._constraints[len(self._constraints) :])
        return guarded

    def analyze_gradient(self, x0: Any = None, *, params: Any = None) -> TermGradients:
        """The objective's terms at the start, the greatest gradient first."""
        from caspar.analysis.term_gradients import term_gradients

        problem, values = self._at_start(x0, params)
        return term_gradients(problem, problem.sized(self._objective) if problem.sized else self._objective, values)

    @naming_shortages
    def verify_gradient(
        self, x0: Any = None, *, params: Any = None, target: str | None = None, device: int | str | None = None
    ) -> GradientCheck:
        """Compare first and second derivatives, as compiled for a target, with finite differences at the start."""
        from caspar.analysis.gradient_check import check_gradient
        from caspar.api.function import function

        target, device = Defaults().under(target=target, device=device)
        compiling = partial(function, target=target, device=device)
        return check_gradient(*self._at_start(x0, params), compiling)

    def to_dot(self) -> str:
        """The formulas as a graph, for Graphviz."""
        from caspar.analysis.dot import to_dot

        named = [(c.name if isinstance(c.name, str) else "constraint", c.condition) for c in self._constraints]
        return to_dot([("maximise" if self.maximize else "minimise", self._objective), *named])

    def _repr_latex_(self) -> str:
        from caspar.model.latex import latex

        lines = [rf"\text{{{'maximise' if self.maximize else 'minimise'}}} \quad & {latex(self._objective)}"]
        for k, condition in enumerate(self.constraints[:13]):
            lines.append(
                (r"\text{subject to} \quad & " if k == 0 else "& ") + (latex(condition) if k < 12 else r"\vdots")
            )
        return r"$$\begin{aligned} " + r" \\ ".join(lines) + r" \end{aligned}$$"


OptimizationProblem = Problem


class ConstraintAnalyzer:
    """Finds which of a problem's constraints and bounds cannot hold together."""

    def __init__(self, problem: Problem, x0: Any = None, *, params: Any = None) -> None:
        from caspar.analysis.conflicts import ConflictSearch

        own, values = problem._at_start(x0, params, inside=False)
        constraints = [Constraint(own.sized(c.condition), c.name) if own.sized else c for c in problem._constraints]
        self._search = ConflictSearch(own, constraints, values)

    def conflicts(self) -> list[Conflict]:
        """Smallest sets that share no row, until what is left can hold. It is empty if the problem is feasible."""
        return self._search.run(lambda cost, variables: Problem(cost, variables=variables).compile())


def _symbols(variables: Any) -> list[Symbol]:
    listed = [variables] if isinstance(variables, Expr | Wrapper) else list(variables)
    symbols: list[Any] = [x.data if isinstance(x, Wrapper) else x for x in listed]
    for x in symbols:
        if not isinstance(x, Symbol):
            raise ModelError(f"`variables` must list whole Symbols; got {x!r}. To hold some entries, use fixed=...")
    return list(dict.fromkeys(symbols))
