"""The terms that lowering has found in a problem, and how sparse they are."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from caspar.compiler.structure.condensing import inputs_of
from caspar.execution.data import Data
from caspar.ir.private import Condensed, Private, roots_with_private
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import Node, building
from caspar.ir.stages import Loop, Source, Stage, members_of, reads, sources, stages, upstream
from caspar.model.constraints import Formulation
from caspar.solvers.common.method import Method
from caspar.solvers.least_squares.method import LevenbergMarquardt
from caspar.solvers.nlp.method import InteriorPoint


class Anatomy(NamedTuple):
    kind: str
    rows: int
    #: For each row.
    values: int
    operations: int
    slopes: int
    unknowns: str


def anatomy(method: Method, problem: Formulation, data: Data) -> list[Anatomy]:
    unknown: dict[Source, Any] = method.model.unknown

    def describe(kind: str, loops: Sequence[Loop], values: Sequence[Node]) -> Anatomy:
        count, results = len(values), [x for x in sources(values) if isinstance(x, Condensed)]
        values = [*values, *(x for stage in results for x in roots_with_private(stage))]
        touched = [[x.value for x in reads([value]) if x.value in unknown] for value in values]
        if kind == "residuals":  # one that reads a product or a long sum counts as full in the arrays behind that
            behind = [
                [x for x in upstream(sources([value])) if x in unknown] if _is_staged(value) else [] for value in values
            ]
            touched = [[x for x in own if x not in whole] + whole for own, whole in zip(touched, behind)]
            slopes = sum(map(len, touched)) + sum(data.size(x.size) - 1 for whole in behind for x in whole)
        else:
            slopes = count * len(inputs_of(results[0], unknown)) if results else sum(map(len, touched))
        names = list(dict.fromkeys(x.name for own in touched for source in own for x in members_of(unknown[source])))
        operations = sum(bool(x.args) and x.op != "read" for x in walk.nodes(walk.expand(values)))
        listed = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
        return Anatomy(kind, data.rows(loops), count, operations, slopes, listed)

    return [describe(*term) for term in _terms(method, problem)]


def _is_staged(value: Node) -> bool:
    return any(isinstance(x, Stage) for x in sources([value]))


def _terms(method: Method, problem: Formulation) -> Iterator[tuple[str, Sequence[Loop], Sequence[Node]]]:
    squares = method.squares.terms if isinstance(method, LevenbergMarquardt) else []
    yield from (("residuals", term.loops, term.residuals) for term in squares)
    with building():
        parts = {"cost": [problem.objective], "constraints": [c.gap for c in problem.constraints]}
        lowered = {kind: method.model.stage(own) for kind, own in parts.items() if own and not squares}
    if isinstance(method, InteriorPoint) and method.functions.condensed:
        lowered = {"cost": method.functions.objective, "constraints": method.functions.gaps}
    for kind, target in lowered.items():
        shown = [stage for stage in stages([target]) if not isinstance(stage, Private | Condensed)]
        rules = [rule for stage in shown for rule in stage.rules if not (stage.operation and rule.direction)]
        yield from ((kind, rule.loops, rule.values) for rule in rules)  # an implicit stage's equation is never run


def sparsity_of(
    terms: Sequence[Anatomy], problem: Formulation, data: Data, factorised: Mapping[str, int]
) -> dict[str, Any]:
    """Of the Jacobian of all terms' rows by the unknowns, and of the matrix that is factorised, if a sparse one is."""
    n = sum(math.prod(data.size(axis.size) for axis in x.tangent_axes) for x in problem.variables)
    rows, nonzeros = (sum(term.rows * getattr(term, field) for term in terms) for field in ("values", "slopes"))
    matrix = {f"matrix_{name}": count for name, count in factorised.items()}
    return {"rows": rows, "columns": n, "nonzeros": nonzeros, "density": min(nonzeros / max(rows * n, 1), 1), **matrix}


def sparsity_line(found: dict[str, Any]) -> str:
    text = "Jacobian {rows:,} x {columns:,} with {nonzeros:,} entries ({density:.2%})"
    if "matrix_rows" in found:
        text += "; matrix of {matrix_rows:,} rows, {matrix_entries:,} entries, {matrix_factor_entries:,} in its factor"
    return text.format(**found)
