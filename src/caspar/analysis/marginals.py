"""Marginalisation: the rows that read some unknowns, as one `Prior` on the others that they read.

The rows are linearised, [J_dropped J_kept r], and QR eliminates the dropped columns. That is the Schur complement of
JᵀJ, without squaring its condition number. There are few columns, so Python's lists are quicker for them than arrays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.linalg import lapack, null_space, orth

from caspar.backends.cpu.blas import qr_in_place
from caspar.compiler.lower.lowering import Lowering
from caspar.compiler.picks import rows_picked
from caspar.errors import ModelError
from caspar.ir.scalar.node import building
from caspar.model.calculus import derivative
from caspar.model.expr import Expr
from caspar.model.geometry.group import GroupManifold
from caspar.model.prior import Picks, Prior, picks
from caspar.model.symbols import Manifold, Named, Parameter, Symbol, find
from caspar.model.traversal import parts_of, replace, walk

#: Less than this of a column's norm is rounding.
DEPENDENT = 1e-13
#: SciPy's LAPACK starts no threads for so few entries.
UNTHREADED = 8000


class Gathered(NamedTuple):
    """[J r] on some columns, with a row for each of those at least; the same of equalities, if there are any; and a
    column in which they have an entry besides, or -1."""

    residuals: np.ndarray
    equalities: np.ndarray | None
    outside: int


class LinearisedRows(Protocol):
    objective: Expr
    values: Mapping[Any, Any]
    #: The first column of each unknown.
    starts: Mapping[Any, int]
    #: What the results of one solver share.
    latest: dict[Any, Any]

    def fixed(self) -> list[int]: ...

    def gather(self, dropped: list[int], columns: list[int], fixed: list[int], root: Named) -> Gathered:
        """The rows that read a dropped column, and those of the prior with this `root`."""


class Selection(NamedTuple):
    """The columns that go and those that stay; and for each part of the prior, its unknown and its flat entries."""

    dropped: list[int]
    kept: list[int]
    rows: list[tuple[Symbol, np.ndarray]]


def marginalize(problem: LinearisedRows, prior: Any, drop: Any, onto: Any) -> dict[Parameter, np.ndarray]:
    if not isinstance(prior, Prior):
        raise ModelError(f"marginalize needs the problem's Prior first, and then what to drop; got {prior!r}")
    values = problem.values
    root = prior.root if prior.root in values else next(filter(prior.root.stands_for, values), None)
    if root is None:
        raise ModelError("This Prior is not part of the problem. Add it to the objective")
    (dropped, kept, targets), fixed = _selection(problem, prior, drop, onto), problem.fixed()
    free = sorted(set(dropped).difference(fixed)) if fixed else dropped
    rows = problem.gather(dropped, free + kept, fixed, root)
    if rows.outside >= 0:
        raise ModelError(
            f"The rows that read the dropped unknowns, or the Prior's own, also read {_name(problem, rows.outside)}. "
            "Put that in the Prior too, or drop it"
        )
    triangle, centres = _eliminated(rows, len(free)), [values[x].take(places) for x, places in targets]
    if (weight := _weight(problem, root)) != 1:
        triangle /= math.sqrt(weight)
    return {
        prior.centre: np.concatenate(centres) if centres[1:] else centres[0],
        prior.root: _by_differences(triangle[:, :-1], [x.manifold for x, _ in targets], centres),
        prior.offset: triangle[:, -1],
    }


def _weight(problem: LinearisedRows, root: Named) -> float:
    """The prior's factor in the cost. The rows have theirs in them already, and must not get this one too."""
    if (Prior, root) not in problem.latest:
        problem.latest[Prior, root] = _weight_of(problem.objective, root)
    if not 0 < (weight := problem.latest[Prior, root](problem.values)) < math.inf:
        raise ModelError(f"The Prior has the weight {weight:g} in the cost, so it cannot stand for other rows")
    return weight


def _weight_of(objective: Expr, root: Named) -> Callable[[Mapping[Any, Any]], float]:
    from caspar.compiler.lower.values import evaluator

    squares = next(e for e in walk([objective]) if e.op == "reduce" and not e.ndim and root in parts_of([e]))
    slope, own = 2 * derivative(replace([objective], {squares: (s := Parameter("s"))})[0], s, 1), {s: np.zeros(())}
    with building():
        node = Lowering().scalar(slope)
    if node.op == "const":
        return lambda _: node.value
    evaluate = evaluator([slope])
    return lambda values: float(evaluate({**values, **own})[0])


def _selection(problem: LinearisedRows, prior: Prior, drop: Any, onto: Any) -> Selection:
    """A window asks the same at each step, so the latest is kept, unless parameters have a say in it."""
    asked = [
        *(drop if isinstance(drop, list | tuple) else [drop]),
        prior,
        *(onto if isinstance(onto, list | tuple) else [onto]),
    ]
    key = [*map(id, asked), *((id(x), start, problem.values[x].shape) for x, start in problem.starts.items())]
    if (latest := problem.latest.get(Selection)) and latest[0] == key:
        return latest[1]
    gone, targets = picks(drop, "`drop`"), prior.parts if onto is None else picks(onto, "`onto`")
    found = _select(problem, gone, targets, renumbered=onto is None)
    if [(x.manifold, len(places)) for x, places in found.rows] != [(x.manifold, e.size) for x, e in prior.parts]:
        raise ModelError(f"`onto` must be like the Prior's own unknowns, {[e for _, e in prior.parts]}")
    if both := set(found.kept).intersection(found.dropped):
        raise ModelError(f"{_name(problem, min(both))} is dropped, so the Prior cannot be on it")
    if not any(isinstance(x, Parameter) for x in parts_of(e for _, e in [*gone, *targets])):
        problem.latest[Selection] = key, found, asked  # which keeps their identities theirs
    return found


def _select(problem: LinearisedRows, drop: Picks, targets: Picks, renumbered: bool) -> Selection:
    values, gone = problem.values, dict[Symbol, set[int]]()
    for x, e in drop:
        own, count = _own(x, problem)
        gone.setdefault(own, set()).update(_rows(x, e, count, values, ""))
    found = Selection([column for x, rows in gone.items() for column in _columns(problem, x, sorted(rows))], [], [])
    for x, e in targets:
        own, count = _own(x, problem)
        before = sorted(gone.get(own, ())) if renumbered else []
        rows, size = _rows(x, e, count - len(before), values, _LEFT * bool(before)), values[own].size // max(count, 1)
        for skipped in before:
            rows = [row + (row >= skipped) for row in rows]
        found.kept.extend(_columns(problem, own, rows))
        found.rows.append((own, np.array([k for row in rows for k in range(row * size, (row + 1) * size)], int)))
    return found


_LEFT = " once the others are dropped. Say with onto=... which unknowns the Prior is to be on"


def _own(x: Any, problem: LinearisedRows) -> tuple[Any, int]:
    """The problem's own copy of an unknown, and its number of rows."""
    own = x if x in problem.starts else find(x, list(problem.starts), "marginalize")
    return own, len(problem.values[own]) if _has_rows(x) else 1


def _has_rows(x: Symbol) -> bool:
    return x.ndim > (x.point_ndim if x.manifold else 0)


def _rows(x: Symbol, e: Expr, count: int, values: Mapping[Any, Any], advice: str) -> list[int]:
    rows = rows_picked(e, x, count, values) if e is x or _has_rows(x) else None
    if rows is None or (advice and e is x):
        raise ModelError(f"{e} must be whole rows of {x.name!r}, which has {count}{advice}")
    return rows


def _width(x: Symbol) -> int:
    """The columns of a row."""
    width = 1
    for axis in x.tangent_axes[_has_rows(x) :]:
        width *= axis.length or 0
    return width


def _columns(problem: LinearisedRows, x: Symbol, rows: Sequence[int]) -> list[int]:
    start, width = problem.starts[x], _width(x)
    return [column for row in rows for column in range(start + row * width, start + (row + 1) * width)]


def _name(problem: LinearisedRows, column: int) -> str:
    start, _, x = max((start, k, x) for k, (x, start) in enumerate(problem.starts.items()) if start <= column)
    return f"{x.name}[{(column - start) // _width(x)}]" if _has_rows(x) else x.name


def _eliminated(rows: Gathered, d: int) -> np.ndarray:
    """[R e] of what is left once the first d columns are free."""
    matrix, n = rows.residuals, rows.residuals.shape[1] - d - 1
    if rows.equalities is not None and np.isfinite(np.r_[matrix, rows.equalities]).all():
        matrix, d = _substituted(matrix, rows.equalities, d)
    elif rows.equalities is not None or not np.isfinite(matrix).all():
        raise ModelError("Cannot marginalize here: a residual or its slope is not finite")
    triangle = _triangle(matrix)
    columns = triangle[:d, :d].T.tolist()
    if any([abs(own[k]) <= DEPENDENT * math.hypot(*own[: k + 1]) for k, own in enumerate(columns)]):  # noqa: C419
        norms = np.linalg.norm(matrix[:, :d], axis=0)  # a direction that nothing observes must take no row
        basis = orth(matrix[:, :d] / np.where(norms > 0, norms, 1), DEPENDENT)
        triangle, d = _triangle(np.c_[basis, matrix[:, d:]]), basis.shape[1]
    return triangle[d : d + n, d:] * _upper(n)


def _triangle(matrix: np.ndarray) -> np.ndarray:
    """R of its QR, above whatever is left below the diagonal."""
    if matrix.size <= UNTHREADED:
        return lapack.dgeqrf(matrix)[0]
    qr_in_place(copy := matrix.copy("F"))
    return copy


@cache
def _upper(n: int) -> np.ndarray:
    return np.triu(np.ones((n, n + 1)))


def _substituted(matrix: np.ndarray, equalities: np.ndarray, d: int) -> tuple[np.ndarray, int]:
    """Solve the equalities for the first d columns. Returns the rows in what they leave free, and how many that is."""
    sizes = np.sqrt((matrix[:, :d] ** 2).sum(0))
    sizes = np.where(sizes > 0, sizes, np.sqrt((equalities[:, :d] ** 2).sum(0)))
    units = 1 / np.where(sizes > 0, sizes, 1)
    lengths = np.sqrt(((equalities[:, :d] * units) ** 2).sum(1))
    scaled = equalities / np.where(lengths > 0, lengths, 1)[:, None]
    own, rest = scaled[:, :d] * units, scaled[:, d:]
    solved = np.linalg.lstsq(own, -rest, DEPENDENT)[0]
    if (abs(own @ solved + rest)[:, :-1] > 1e-8 * abs(rest[:, :-1]).max(0)).any():
        raise ModelError(
            "The constraints on the dropped unknowns hold the others exactly, which no Prior can. Give the dropped "
            "ones a Prior in place of a fixed value, or drop the noise that enters those constraints too"
        )
    free, part = null_space(own, DEPENDENT), matrix[:, :d] * units
    return np.c_[part @ free, matrix[:, d:] + part @ solved], free.shape[1]


def _by_differences(root: np.ndarray, manifolds: list[Manifold | None], centres: list[np.ndarray]) -> np.ndarray:
    """A manifold that is no group has no logarithm, so a Prior takes the differences of its stored numbers."""
    if all(manifold is None or isinstance(manifold, GroupManifold) for manifold in manifolds):
        return root
    blocks, end = [], 0
    for manifold, centre in zip(manifolds, centres):
        if manifold is None or isinstance(manifold, GroupManifold):
            width = len(centre) // manifold.size * manifold.dof if manifold else len(centre)
            blocks.append(root[:, end : (end := end + width)])
        else:
            for point in centre.reshape(-1, manifold.size):
                blocks.append(root[:, end : (end := end + manifold.dof)] @ np.linalg.pinv(_tangents(manifold)(point)))
    return np.concatenate(blocks, axis=1)


@cache
def _tangents(manifold: Manifold) -> Callable[[np.ndarray], np.ndarray]:
    from caspar.compiler.lower.values import evaluator

    x, step = Parameter("x", manifold.size), Parameter("step", value=np.zeros(manifold.dof))
    slopes = evaluator([manifold.move(x, step).jacobian(step)])
    return lambda point: slopes({x: point})[0]
