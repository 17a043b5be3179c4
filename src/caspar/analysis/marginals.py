"""Marginalisation: the rows that read some unknowns, as one `Prior` on the others that they read.

The rows are linearised, [J_dropped J_kept r], and QR eliminates the dropped columns. That is the Schur complement of
JᵀJ, without squaring its condition number.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Protocol

import numpy as np
from scipy.linalg import lapack, null_space, orth

from caspar.analysis.kept_factor import columns_picked
from caspar.compiler.lower.picks import pick
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.model.expr import Expr
from caspar.model.geometry.group import GroupManifold
from caspar.model.prior import Prior, counted, picks
from caspar.model.symbols import Manifold, Named, Parameter, Symbol, find

#: Less than this of a column's norm is rounding.
DEPENDENT = 1e-13


class Rows(Protocol):
    """A problem's rows, linearised at a point."""

    values: Mapping[Any, Any]

    def columns(self, x: Symbol) -> np.ndarray:
        """In the shape of its tangent."""

    def fixed(self, x: Symbol) -> np.ndarray: ...

    def reading(self, dropped: np.ndarray, root: Named) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The columns that matter, then [J r] on them: of the residuals, and of the equalities, that read a dropped
        column. The rows of the prior, which has this `root`, are always among them."""


def marginalize(rows: Rows, variables: list[Symbol], prior: Any, drop: Any, onto: Any) -> dict[Parameter, np.ndarray]:
    if not isinstance(prior, Prior):
        raise ModelError(f"marginalize needs the problem's Prior first, and then what to drop; got {prior!r}")
    values, known_variables = rows.values, set(variables)
    root = prior.root if prior.root in values else next(filter(prior.root.stands_for, values), None)
    if root is None:
        raise ModelError("This Prior is not part of the problem. Add it to the objective")

    def own(x: Symbol) -> Any:
        return x if x in known_variables else find(x, variables, "marginalize")

    def columns(x: Symbol, e: Expr, among: np.ndarray, known: Mapping[Any, Any] = values) -> np.ndarray:
        if (found := _checked(columns_picked, x, e, among, known)) is None:
            raise ModelError(f"{e} is out of range: {x.name!r} has {len(among)} rows" + _LEFT * (known is not values))
        return found.ravel()

    dropped = np.unique(np.concatenate([columns(x, e, rows.columns(own(x))) for x, e in picks(drop, "`drop`")]))
    targets = prior.parts if onto is None else counted(picks(onto, "`onto`"))
    if onto is not None and [(x.manifold, e.size) for x, e in targets] != [(x.manifold, e.size) for x, e in prior.parts]:
        raise ModelError(f"`onto` must be like the Prior's unknowns, {[e for _, e in prior.parts]}")
    kept, centres = [], []
    for x, e in targets:
        among, known = rows.columns(own(x)), values
        if onto is None and among.ndim > bool(x.manifold):
            left = ~_among(among.reshape(len(among), -1), dropped).all(1)
            among, known = among[left], {**values, own(x): values[own(x)][left]}
        kept.append(columns(x, e, among, known))
        centres.append(_checked(pick, e, known[own(x)], Data(known)).ravel())
    triangle = _eliminated(rows, variables, dropped, np.concatenate(kept), root)
    return {
        prior.centre: np.concatenate(centres),
        prior.root: _by_differences(triangle[:, :-1], [x.manifold for x, _ in targets], centres),
        prior.offset: triangle[:, -1].copy(),
    }


_LEFT = " once those are dropped. Say with onto=... which unknowns the Prior is to be on"


def _checked(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (IndexError, ValueError):
        return None


def _among(columns: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered.take(ordered.searchsorted(columns), mode="clip") == columns if len(ordered) else columns < 0


def _eliminated(rows: Rows, variables: list[Symbol], dropped: np.ndarray, kept: np.ndarray, root: Named) -> np.ndarray:
    """[R e], with a row for each kept column. One that is listed again gets zeros."""
    columns, residuals, equalities = rows.reading(dropped, root)
    fixed = np.sort(np.concatenate([rows.columns(x)[rows.fixed(x)].ravel() for x in variables]))
    if (both := _among(kept, dropped)).any():
        raise ModelError(f"{_name(rows, variables, kept[both][0])} is dropped, so the Prior cannot be on it")
    place = {column: k for k, column in reversed(list(enumerate(kept.tolist())))}
    free = ~_among(columns, fixed)
    gone, places = _among(columns, dropped), np.array([place.get(column, -1) for column in columns.tolist()], int)
    for k in np.flatnonzero(free & ~gone & (places < 0)):
        if residuals[:, k].any() or equalities[:, k].any():
            raise ModelError(
                f"The rows that read the dropped unknowns, or the Prior's own, also read "
                f"{_name(rows, variables, columns[k])}. Put that in the Prior too, or drop it"
            )
    gone, stays, n = np.flatnonzero(gone & free), np.flatnonzero(places >= 0), len(kept)

    def arranged(matrix: np.ndarray) -> np.ndarray:
        out = np.zeros((max(len(matrix), len(gone) + n + 1), len(gone) + n + 1), order="F")
        out[: len(matrix), : len(gone)], out[: len(matrix), -1] = matrix[:, gone], matrix[:, -1]
        out[: len(matrix), len(gone) + places[stays]] = matrix[:, stays]
        if not np.isfinite(out).all():
            raise ModelError("Cannot marginalize here: a residual or its slope is not finite")
        return out

    matrix, d = arranged(residuals), len(gone)
    if len(equalities):
        matrix, d = _substituted(matrix, arranged(equalities)[: len(equalities)], d)
    triangle = lapack.dgeqrf(matrix)[0]
    norms = np.sqrt((matrix[:, :d] ** 2).sum(0))
    if not (abs(triangle.diagonal()[:d]) > DEPENDENT * norms).all():  # a direction that nothing observes takes no row
        basis = orth(matrix[:, :d] / np.where(norms > 0, norms, 1), DEPENDENT)
        triangle, d = lapack.dgeqrf(np.c_[basis, matrix[:, d:]])[0], basis.shape[1]
    return np.triu(triangle[d : d + n, d:])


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


def _name(rows: Rows, variables: list[Symbol], column: int) -> str:
    x, index = next(
        (x, found[0]) for x in variables if len(found := np.argwhere(np.atleast_1d(rows.columns(x) == column)))
    )
    return f"{x.name}{index[: -1 if x.manifold or x.ndim > 1 else x.ndim].tolist() or ''}"
