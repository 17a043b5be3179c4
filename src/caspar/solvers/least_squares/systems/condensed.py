"""Residuals with a network or a solve in each row, as sparse rows. See `compiler/structure/condensing.py`."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy

from caspar.compiler.autodiff.condensed_rows import CondensedRow
from caspar.compiler.codegen.point import Point
from caspar.compiler.structure.condensing import condense, inputs_of
from caspar.compiler.structure.squares import LeastSquares, Term
from caspar.ir.implicit import Inputs, Solved
from caspar.ir.private import Condensed, Private, private_sources
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import ONE, Node, total
from caspar.ir.stages import Stage, reread, rewrite, sources


def condensed_residuals(problem: LeastSquares) -> Stage | None:
    """With a rule for each term, unless some stage joins the rows."""
    (residuals,) = rewrite([problem.residual_stage()], lambda read: read)
    if not problem.moves_by_stages:
        condense([residuals], problem.unknown, whole=True)
    read = walk.postorder([residuals], _formulas_under)
    local = all(isinstance(stage, Private | Condensed) for stage in read[:-1])
    return residuals if local and not problem.moves_by_stages else None


def pattern_of(problem: LeastSquares) -> LeastSquares | None:
    """A problem with no stages, whose rows read the same unknowns. Nothing else about it is the same."""
    if not (residuals := condensed_residuals(problem)):
        return None
    sums = {x: total(inputs_of(x, problem.unknown)) for x in sources(residuals.roots) if isinstance(x, Condensed)}
    pattern = copy(problem)
    pattern.staged, pattern.terms = False, []
    for term, rule in zip(problem.terms, residuals.rules, strict=True):
        values = _with_results(rule.values, lambda read, slot: sums[read.value])
        values = walk.transform(values, _without_stage)
        pattern.terms.append(term if values == list(term.residuals) else Term.of_squares(term.loops, values))
    return pattern


def _formulas_under(stage: Stage) -> list[Stage]:
    """A root or an integration joins no rows: a row that reads it names the unknowns on which it depends."""
    return [x for x in sources(stage.roots) if isinstance(x, Stage) and not isinstance(x, Solved | Inputs)]


def _without_stage(x: Node) -> Node:
    if x.op == "read" and isinstance(x.value, Solved | Inputs):
        return ONE
    return total(x.args[2:]) if x.op == "jet" else x


def linearised(residuals: Stage, point: Point) -> Stage:
    """With the same values and Jacobian. Each result of a condensed row is its value plus its slopes times the step."""
    (residuals,) = point.perturbed([residuals])
    rows = {x: CondensedRow(x, point.offset) for x in sources(residuals.roots) if isinstance(x, Condensed)}
    jacobians = {x: row.jacobian() for x, row in rows.items()}

    def expansion(read: Node, slot: Node) -> Node:
        block, number = jacobians[read.value], rows[read.value].row.index
        columns = {a for k, a, _ in block.nonzeros if slot.op != "const" or k == slot.value}
        slopes = (block.entry(slot, a, number) * point.offset.read(block.columns[a]) for a in sorted(columns))
        return read + total(slopes)

    residuals.rules = [x.with_roots([*x.indices, *_with_results(x.values, expansion)]) for x in residuals.rules]
    return residuals


def _with_results(values: tuple[Node, ...], change: Callable[[Node, Node], Node]) -> list[Node]:
    """`change` is given each read of a condensed stage and its place in the row, and may use the private row's loop."""

    def changed(read: Node) -> Node:
        if not isinstance(read.value, Condensed):
            return read
        (results,) = private_sources(read.value.roots)
        row, slot = read.args[0] // results.size, read.args[0] % results.size
        return walk.substitute([change(read, slot)], {results.outer[0].index: row})[0]

    return reread(values, changed)
