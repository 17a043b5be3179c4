"""What a solver is going to do, and why."""

from __future__ import annotations

from typing import Any

from caspar.analysis.anatomy import anatomy, sparsity_line, sparsity_of
from caspar.analysis.tables import Report, in_bytes, markdown
from caspar.backends.choose import has_gpu
from caspar.execution.binding import Binding
from caspar.execution.executable import Executable
from caspar.solvers import choose as methods
from caspar.solvers.info import SolverInfo
from caspar.solvers.least_squares.systems import choose as linear
from caspar.solvers.nlp.kkt import choose as kkt


class Explanation(Report):
    """A report, with its figures as attributes."""

    memory_bytes: int
    #: What `memory_limit` allows, or else what the target has.
    available_bytes: int
    sparsity: dict[str, Any]


def explain(compiled: Executable, info: SolverInfo, parameters: Any, asked: dict[str, str]) -> Explanation:
    method, backend, problem = compiled.method, compiled.backend, info.problem
    algorithm = compiled.algorithm
    bound = compiled.setup.rehearse(compiled.code, backend, parameters)
    needed, available = bound.space.memory.peak, backend.memory_limit or backend.memory().capacity()
    size = "large enough" if method.prefers_gpu() else "too small"
    reasons = {"lm": linear.REASONS, "interior-point": kkt.REASONS, "sqp": kkt.REASONS}.get(algorithm.method, {})
    why = {
        "Method": (algorithm.method, asked["method"], methods.REASONS.get(algorithm.method)),
        "Linear solver": (
            algorithm.linear_solver,
            info.options.get("linear_solver", "auto") if reasons else "auto",
            reasons.get(algorithm.linear_solver, "it is this method's own"),
        ),
        "Target": (
            info.target,
            asked["target"],
            asked["target"] == "auto"
            and f"the problem is {size} for a GPU" + ("" if has_gpu() else ", and there is none"),
        ),
    }
    unknowns = ", ".join(f"{x.name} {x.shape or ''}".strip() for x in problem.variables[:6])
    terms, sparsity = anatomy(method, problem, bound), sparsity_of(method, problem, bound)
    rows = [(x.kind, f"{x.rows:,}", x.values, f"{x.operations:,}", x.unknowns) for x in terms]
    more = ", ..." * (len(problem.variables) > 6)
    lines = [
        f"Unknowns: {sum(x.size for x in problem.variables):,}, in {unknowns}{more}",
        *(f"{name}: {got}, as {cause if wish == 'auto' else 'asked'}" for name, (got, wish, cause) in why.items()),
        f"Sparsity: {sparsity_line(sparsity)}",
        f"Code: {compiled.code.kernel_count} kernels in {algorithm.dtype}",
        f"Memory: {in_bytes(needed)} needed, {in_bytes(available)} available"
        + ". It will not fit" * (needed > available),
        *_placement(bound, backend.host is not None),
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
