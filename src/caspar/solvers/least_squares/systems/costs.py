"""About how long an iteration would take with each linear solver, in nanoseconds on one core."""

from __future__ import annotations

import math

from caspar.compiler.structure.blocks import Structure
from caspar.compiler.structure.squares import LeastSquares, rows_of
from caspar.ir.stages import Stage, reads, sources, stages
from caspar.linalg.dense import estimate
from caspar.linalg.dense.elimination import BLOCKED
from caspar.solvers.least_squares.systems.direct import WIDEST

#: A multiplication in a matrix product, and in a pass along vectors; an entry from memory; and one through a table.
PRODUCT, VECTOR, STREAMED, SCATTERED = 0.035, 0.2, 0.5, 1.5
#: A kernel's start, or a column's share of a front.
STEP = 40
#: QR keeps twice the digits, which is worth this factor in time. With few unknowns and entries, it is worth any.
DIGITS, FEW, SMALL_JACOBIAN = 2, 20, 100_000
#: Where no host can turn to it later, it is worth any up to this time.
SLOW_QR = 1e7
#: Conjugate gradients take about so many products for a step, if all goes well. Up to DENSE unknowns, or a QUICK
#: factorisation, exact steps are worth more than they could save.
PRODUCTS, DENSE, QUICK = 50, 500, 5e7
#: They are given up once they have taken as long as so many factorisations.
PATIENCE = 5
#: A sparse factorisation that takes this long has a set-up of seconds.
HEAVY = 2.5e8
#: A retraction of stages is run once for each column of a stored Jacobian, so fewer are factorised.
DENSE_STAGED = 100
#: A Jacobian may have so many entries, or about as many as the model reads; and so many columns, in all and for QR.
LARGE_JACOBIAN, MOST_COLUMNS, QR_COLUMNS = 20_000_000, 10_000, 2000
#: With more entries than this, one that is far larger than the data is stored only once conjugate gradients prove slow.
BULKY_JACOBIAN = 4_000_000
#: Up to so many unknowns, no fill can make the sparse factorisation slow.
ANY_FILL = 1500
#: That takes the products of two entries of J one by one: at most so many in the code, and so many over all rows.
PRODUCTS_IN_CODE, PRODUCTS_IN_ALL = 10_000, 50_000_000


def iteration_times(
    problem: LeastSquares, n: int, structure: Structure | None, attended: bool, only_sparse: bool = False
) -> dict[str, float]:
    """For those that are within reach. Unless the solve is `attended`, no host can turn to QR when digits run out."""
    m, times = problem.residual_count, dict[str, float]()
    in_code, in_all = _products(problem)
    if not problem.staged and (n > FEW or only_sparse) and in_code <= PRODUCTS_IN_CODE and in_all <= PRODUCTS_IN_ALL:
        from caspar.solvers.least_squares.systems.fill import affordable

        if n > ANY_FILL and structure is not None and affordable(*structure, problem.graduated):
            return {"ldlt": 0}
        if n <= ANY_FILL:
            times["ldlt"] = 3 * SCATTERED * in_all + STEP * n + PRODUCT * n**3 / 6
    if not only_sparse:
        times |= dense_times(problem, n, attended)
    may_change, operations = attended and not problem.penalties, _operations(problem)
    bulky = may_change and m * n > max(BULKY_JACOBIAN, 2 * operations)
    if not times or (n > DENSE and "ldlt" not in times and (bulky or min(times.values()) > QUICK)):
        product = 2 * STREAMED * (operations + 5 * m + 5 * n) + 10 * STEP
        times = {"pcg": product * (PRODUCTS if may_change else max(n, PRODUCTS))} | times
        if bulky:  # they go first, whatever they may cost
            times["pcg"] = min(times.values())
    return times


def with_stored_rows(problem: LeastSquares, n: int, times: dict[str, float], may_change: bool) -> dict[str, float]:
    """The times, with that of a sparse factorisation of rows that form no blocks, if a dense one would be slow."""
    dense = min((time for name, time in times.items() if name != "pcg"), default=math.inf)
    if dense <= SLOW_QR:
        return times
    from caspar.solvers.least_squares.systems.fill import stored_work

    if not (work := stored_work(problem, dense / (2 * SCATTERED))):
        return times
    time = 2 * SCATTERED * work[0] + 2 * PRODUCT * work[1] + STEP * n
    iterative = times.get("pcg", time)
    if may_change and time > max(min(HEAVY, PATIENCE * iterative), QUICK):  # conjugate gradients go first
        return times | {"pcg": min(iterative, time), "ldlt": time}
    return {name: x for name, x in times.items() if name != "pcg" or time > HEAVY} | {"ldlt": time}


def dense_times(problem: LeastSquares, n: int, attended: bool) -> dict[str, float]:
    m, times = problem.residual_count, dict[str, float]()
    if n <= FEW and m * n <= SMALL_JACOBIAN:
        return {"qr": 0}
    _, in_all = _products(problem)
    if problem.width <= WIDEST and n <= DENSE:
        times["cholesky"] = (PRODUCT if n <= WIDEST else 4 * SCATTERED) * in_all + STEP * n + VECTOR * n**3 / 6
    if can_store_jacobian(problem, n):
        stored = STREAMED * 4 * m * n
        rate = 3 * PRODUCT if n >= BLOCKED and attended else VECTOR
        if n <= QR_COLUMNS:
            times["qr"] = (3 * stored + 2 * STEP * n + rate * (m + n) * n**2) / DIGITS
        if problem.width > WIDEST and (attended or n > DENSE or times["qr"] > SLOW_QR):
            times["cholesky"] = stored + 10 * STEP * n + PRODUCT * m * n**2 / 2 + PRODUCT * n**3 / 6
    return times


def most_products(times: dict[str, float]) -> int:
    """After so many, conjugate gradients should give way to a factorisation. It is 0 if none is within reach."""
    direct = [time for name, time in times.items() if name != "pcg"]
    return round(PATIENCE * PRODUCTS * min(direct, default=0) / times["pcg"])


def can_store_jacobian(problem: LeastSquares, n: int) -> bool:
    """Each stage between the unknowns and the residuals may have one too."""
    if n > (DENSE_STAGED if problem.moves_by_stages else MOST_COLUMNS):
        return False
    rows = problem.residual_count
    if n > DENSE:
        rows = max(rows, n, *(estimate(stage.size) for stage in _stages(problem)))
    return rows * n <= max(LARGE_JACOBIAN, 2 * _operations(problem))


def _stages(problem: LeastSquares) -> list[Stage]:
    return stages(sources(r for term in problem.terms for r in term.residuals))


def _operations(problem: LeastSquares) -> int:
    """The reads of the unknowns and of what follows from them, in one evaluation of the residuals."""
    templates = [(term.loops, term.residuals) for term in problem.terms]
    templates += [(rule.loops, rule.values) for stage in _stages(problem) for rule in stage.rules]
    moving = (sum(x.value in problem.unknown or isinstance(x.value, Stage) for x in reads(own)) for _, own in templates)
    return sum(rows_of(loops) * count for (loops, _), count in zip(templates, moving))


def _products(problem: LeastSquares) -> tuple[int, int]:
    """Of two entries in a row of J: how many the code would have, and how many all rows."""
    in_code = in_all = 0
    for term in () if problem.staged else problem.terms:
        products = sum(sum(x.value in problem.unknown for x in reads([r])) ** 2 for r in term.residuals) // 2
        in_code, in_all = in_code + products, in_all + products * rows_of(term.loops)
    return in_code, in_all
