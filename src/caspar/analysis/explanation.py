"""What a solver is going to do, and why."""

from __future__ import annotations

from typing import Any

import numpy as np

from caspar.analysis.anatomy import Anatomy, anatomy, sparsity_line, sparsity_of
from caspar.analysis.tables import Report, in_bytes, markdown
from caspar.backends.choose import has_gpu
from caspar.execution.binding import Binding
from caspar.execution.data import Data
from caspar.execution.executable import Executable
from caspar.ir.scalar.node import building
from caspar.linalg.sparse.setup import MOST_DENSE_ROWS
from caspar.solvers import choose as methods
from caspar.solvers.info import SolverInfo
from caspar.solvers.least_squares.incremental.state import KeptState
from caspar.solvers.least_squares.method import LevenbergMarquardt
from caspar.solvers.least_squares.systems import choose as linear
from caspar.solvers.nlp.kkt import choose as kkt


class Explanation(Report):
    """A report, with its figures as attributes."""

    memory_bytes: int
    #: What `memory_limit` allows, or else what the target has.
    available_bytes: int
    sparsity: dict[str, Any]

    def noting(self, line: str) -> Explanation:
        vars(text := Explanation(f"{line}\n{self}")).update(vars(self))
        return text


def explain(compiled: Executable, info: SolverInfo, parameters: Any, asked: dict[str, str]) -> Explanation:
    method, backend, problem = compiled.method, compiled.backend, info.problem
    algorithm = compiled.algorithm
    bound = compiled.setup.rehearse(compiled.code, backend, parameters)
    needed, available = bound.space.memory.peak, backend.memory_limit or backend.memory().capacity()
    size = "large enough" if method.prefers_gpu() else "too small"
    reasons = {"lm": linear.REASONS, "interior-point": kkt.REASONS, "sqp": kkt.REASONS}.get(algorithm.method, {})
    threshold = info.options.get("sparsity_threshold")
    why = {
        "Method": (algorithm.method, asked["method"], methods.REASONS.get(algorithm.method)),
        "Linear solver": (
            algorithm.linear_solver,
            info.options.get("linear_solver", "auto") if reasons else "auto",
            (threshold is not None and _by_density(compiled, bound, threshold))
            or reasons.get(algorithm.linear_solver, "it is this method's own"),
        ),
        "Target": (
            info.target,
            asked["target"],
            asked["target"] == "auto"
            and f"the problem is {size} for a GPU" + ("" if has_gpu() else ", and there is none"),
        ),
    }
    unknowns = ", ".join(f"{x.name} {x.shape or ''}".strip() for x in problem.variables[:6])
    terms = anatomy(method, problem, bound.data)
    sparsity = sparsity_of(terms, problem, bound.data, bound.factorised)
    more = ", ..." * (len(problem.variables) > 6)
    lines = [
        f"Unknowns: {sum(x.size for x in problem.variables):,}, in {unknowns}{more}",
        *(f"{name}: {got}, as {cause if wish == 'auto' else 'asked'}" for name, (got, wish, cause) in why.items()),
    ]
    return _report(lines, _placement(bound, backend.host is not None), compiled, terms, sparsity, needed, available)


def _by_density(compiled: Executable, bound: Binding, threshold: float) -> str | None:
    """What `sparsity_threshold` has decided, if anything."""
    if isinstance(method := compiled.method, LevenbergMarquardt):
        with building():
            matrix, density, is_dense = "Jacobian", linear.density(method.squares), method.system.dense
    elif "density" in bound.factorised and method.linear_solver == "ldlt":
        matrix, density, is_dense = (
            "KKT matrix",
            bound.factorised["density"],
            bound.factorised["rows"] <= MOST_DENSE_ROWS,
        )
    else:
        return None
    outcome = "so it is handled as dense" if is_dense else "but it is too large to be handled as dense"
    side, outcome = ("above", outcome) if density > threshold else ("not above", "so it is handled as sparse")
    return f"the {matrix}'s density of {density:.3g} is {side} sparsity_threshold = {threshold:g}, {outcome}"


def _report(
    choices: list[str],
    notes: list[str],
    compiled: Executable,
    terms: list[Anatomy],
    sparsity: Any,
    needed: int,
    available: int,
) -> Explanation:
    rows = [(x.kind, f"{x.rows:,}", x.values, f"{x.operations:,}", x.unknowns) for x in terms]
    lines = [
        *choices,
        f"Sparsity: {sparsity_line(sparsity)}",
        f"Code: {compiled.code.kernel_count} kernels in {compiled.algorithm.dtype}",
        f"Memory: {in_bytes(needed)} needed, {in_bytes(available)} available"
        + ". It will not fit" * (needed > available),
        *notes,
        "",
        markdown(("Term", "Rows", "Values a row", "Operations a row", "Reads"), rows[:40]),
        *([f"and {len(rows) - 40:,} more terms"] if len(rows) > 40 else []),
    ]
    text = Explanation("\n".join(lines))
    text.memory_bytes, text.available_bytes, text.sparsity = needed, available, sparsity
    return text


def _placement(bound: Binding, asked: bool) -> list[str]:
    if bound.space.server is None:
        return ["Placement: all on the target, as there is no sparse factorisation to move"] * asked
    matrix, vector = (in_bytes(8 * bound.factorised[count]) for count in ("entries", "rows"))
    return [
        "Placement: the model is evaluated on the target, and the matrix is factorised on the cpu",
        f"Transfers: {matrix} to the host for each factorisation, and {vector} each way for each solve with it",
    ]


def explain_kept(compiled: Executable, state: KeptState, asked: dict[str, str]) -> Explanation:
    """For a problem that grows. Its sizes are those of the latest solve, or zero before the first."""
    backend, problem, bound = compiled.backend, compiled.problem, state.bound
    arrays = [*problem.variables, *problem.parameters]
    data = Data(bound.data.values if bound else {x: np.zeros([n or 0 for n in x.shape]) for x in arrays})
    terms = anatomy(compiled.method, problem, data)
    sparsity = sparsity_of(terms, problem, data, state.forest.sparsity() if bound else {})
    unknowns = ", ".join(f"{x.name} {data.values[x].shape or ''}".strip() for x in problem.variables[:6])
    why = "a change reaches few fronts, one after another" if asked["target"] == "auto" else "asked"
    lines = [
        f"Unknowns: {sparsity['columns']:,} {'in the latest solve' if bound else 'before any solve'}, in {unknowns}",
        f"Method: lm, as {methods.REASONS['lm']}",
        "Linear solver: ldlt, whose factor is kept from one solve to the next, as the unknowns grow",
        f"Target: {backend.name}, as {why}",
    ]
    available = backend.memory_limit or backend.memory().capacity()
    return _report(lines, [], compiled, terms, sparsity, bound.space.memory.peak if bound else 0, available)
