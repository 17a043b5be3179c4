"""The null space of a sparse matrix, whatever the units of its rows and columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

#: A singular value of the equilibrated matrix that is below FLAT is rounding error. AᵀA resolves those above RESOLVED.
FLAT, RESOLVED = 1e-12, 1e-5
#: Where only AᵀA is affordable, this takes the place of FLAT.
UNRESOLVED = 1e-9
#: Up to DENSE columns, all null vectors are found; past that, SOUGHT of them.
DENSE, SOUGHT = 400, 16
#: The most products for each entry of A that AᵀA may take, and the most entries of AAᵀ for a saddle-point system.
WIDEST, MOST_FILL = 500, 5e7
#: For so many columns that are nearly full, SuperLU's ordering makes room.
FULL_COLUMNS = 10
#: Up to so many long rows are scaled by this, to be the last pivots.
LONG_ROWS, LATE = 32, 1e-8
#: Columns of like units are scaled within this factor of each other, so that one of mere rounding error stays small.
ALIKE = 1e3
#: Of a matrix with MANY entries and rows to spare, TALL rows for each column are looked at first.
MANY, TALL = 500_000, 3
#: Entries below this may have lost digits to underflow.
UNDERFLOWED = 1e-250
#: For `splu`, on a matrix that needs no pivoting. The pivots then have the signs of its eigenvalues.
SYMMETRIC: dict[str, Any] = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
PIVOTING: dict[str, Any] = {"diag_pivot_thresh": 0.1}


def null_space(a: Any, groups: np.ndarray, flat: float = FLAT) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal rows v and a scale for each column, with a @ (scale · v) = 0.

    Columns with the same positive number in `groups` have like units.
    """
    if a.shape[0] > 2 * TALL * a.shape[1] and a.nnz > MANY and (found := _of_some_rows(a, groups, flat)):
        return found
    a, scale = _significant(a), np.ones(a.shape[1])
    rest = np.flatnonzero(~determined(a, groups == 0))
    if not len(rest):
        return np.zeros((0, len(scale))), scale
    a, groups = a[:, rest], groups[rest]
    a = a[np.flatnonzero(np.diff(a.indptr))]
    columns, least = equilibrate(a)[1], np.full(groups.max() + 1, np.inf)
    np.minimum.at(least, groups, np.where(_norms(a, 0) > 0, columns, np.inf))
    columns = np.where(groups > 0, np.minimum(columns, ALIKE * least[groups]), columns)
    vectors = _null_vectors(a, columns, flat)
    if len(rest) > DENSE and not groups.any() and can_augment(a):
        vectors, columns = _confirmed(a, vectors, columns, flat)
    basis = np.zeros((len(vectors), len(scale)))
    basis[:, rest], scale[rest] = vectors, columns
    return basis, scale


def _of_some_rows(a: Any, groups: np.ndarray, flat: float) -> tuple[np.ndarray, np.ndarray] | None:
    """The null space of a sample of the rows holds that of all. So it is the answer, if the other rows agree."""
    a, (m, n) = sparse.csr_array(a), a.shape
    basis, scale = null_space(a[np.random.default_rng(0).choice(m, TALL * n, replace=False)], groups, flat)
    vectors = (basis * scale).T
    return (basis, scale) if (abs(a @ vectors) <= flat * (abs(a) @ scale)[:, None] / n).all() else None


def stacked(*parts: Any) -> Any:
    """Matrices, which may be dense, one below another."""
    return sparse.vstack([sparse.csr_array(part) for part in parts], "csr")


def scaled(a: Any, rows: Any, columns: Any) -> Any:
    a = sparse.csr_array(a, copy=True)
    a.data *= np.broadcast_to(columns, a.shape[1])[a.indices]
    a.data *= np.repeat(np.broadcast_to(rows, a.shape[0]), np.diff(a.indptr))
    return a


def equilibrate(a: Any) -> tuple[np.ndarray, np.ndarray]:
    """Factors for the rows and columns, after which each row has length one and no column is negligible.

    Sinkhorn's iteration on |a|ᵖ. It is slow to close gaps of many decades, so p starts small: the ε-scaling of
    Schmitzer (2019). A column is raised until it has what equal entries would give it, or a whole row's worth. Asking
    for more would make the factors grow geometrically along a chain.
    """
    a = abs(_significant(a))
    pattern, columns = a.astype(bool).astype(float), _inverse(_norms(a, 0))
    wanted = np.minimum(_inverse(np.diff(a.indptr)) @ pattern, 1)
    for power in 2.0 ** np.arange(-4, 2):
        weights = scaled(a, 1.0, columns)
        weights, growth = scaled(weights, _inverse(_norms(weights, 1)), 1.0).power(power), np.ones(len(columns))
        for _ in range(30):
            share = np.where(wanted > 0, growth * (_inverse(weights @ growth) @ weights) * _inverse(wanted), 1)
            if share.min(initial=1) > 0.8**power:
                break
            growth /= share.clip(0.01**power, 1)
        columns *= growth ** (1 / power)
    return _inverse(_norms(scaled(a, 1.0, columns), 1)), columns


def triangle(a: Any, basis: np.ndarray) -> np.ndarray:
    """R of the pivoted QR factorisation of a @ basis, with its columns put back, from a part of the rows at a time."""
    r: Any = np.zeros((0, basis.shape[1]))
    for start in range(0, a.shape[0], 20_000):
        r, order = linalg.qr(np.vstack([r, a[start : start + 20_000] @ basis]), mode="r", pivoting=True)
        r = r[: len(order), np.argsort(order)]
    return r


def saddle_point(top: Any, a: Any, diagonal: np.ndarray) -> Any:
    """[[top, aᵀ], [a, -diagonal]].

    With a small diagonal, pivots come from a itself and aᵀa is never formed (Björck, Numerical Methods for Least
    Squares Problems, 1996, section 2.5).
    """
    return sparse.block_array([[top, a.T], [a, -sparse.diags_array(diagonal)]], format="csc")


def pivoted_solver(matrix: Any, n: int) -> Callable[[np.ndarray], np.ndarray]:
    """For a saddle-point matrix with n unknowns. A pivot in a long row of `a` would fill all other rows. So a few such
    are scaled down, and give a pivot only where nothing else does, as for the gauge that they fix."""
    long = np.diff(matrix.tocsr().indptr) > 10 * np.sqrt(matrix.shape[0])
    long[:n] = False
    rows = np.where(long & (long.sum() <= LONG_ROWS), LATE, 1.0)
    factors = splu(scaled(matrix, rows, 1.0).tocsc(), **PIVOTING)
    return lambda right: factors.solve(rows[:, None] * right)


def can_augment(a: Any) -> bool:
    """Whether a saddle-point system is affordable. With pivoting it may fill as AAᵀ does, which cameras make dense."""
    counts = np.sort(np.diff(a.tocsc().indptr))[:-FULL_COLUMNS]
    return np.sum(counts**2.0) <= max(MOST_FILL, 50 * a.nnz)


def can_square(a: Any) -> bool:
    """Whether AᵀA is affordable. One long row fills it."""
    return np.sum(np.diff(sparse.csr_array(a).indptr) ** 2.0) <= WIDEST * a.nnz


def _significant(a: Any) -> Any:
    a = sparse.csr_array(a, copy=True)
    a.data[abs(a.data) < UNDERFLOWED] = 0
    a.eliminate_zeros()
    return a


def _norms(a: Any, axis: int) -> np.ndarray:
    """Euclidean, with no overflow or underflow."""
    lines, norms = a.tocsr() if axis else a.tocsc(), np.zeros(a.shape[1 - axis])
    filled = np.diff(lines.indptr) > 0
    norms[filled] = np.hypot.reduceat(abs(lines.data), lines.indptr[:-1][filled])
    return norms


def _inverse(x: np.ndarray) -> np.ndarray:
    return 1 / np.where(x > 0, x, 1)


def determined(a: Any, eligible: np.ndarray) -> np.ndarray:
    """Columns that are zero in every null vector by substitution: each is the last one left in some row.

    That is exact, however ill-conditioned a long recurrence is.
    """
    known, by_column, counts = np.zeros(a.shape[1], bool), a.tocsc(), np.diff(a.indptr)
    sums = a.astype(bool).astype(np.int64) @ np.arange(a.shape[1])  # of the columns left, so of the last one
    pending = np.flatnonzero(counts == 1).tolist()
    while pending:
        if counts[row := pending.pop()] == 1 and eligible[column := sums[row]]:
            rows = by_column.indices[by_column.indptr[column] : by_column.indptr[column + 1]]
            known[column] = True
            counts[rows] -= 1
            sums[rows] -= column
            pending += rows[counts[rows] == 1].tolist()
    return known


def _confirmed(a: Any, vectors: np.ndarray, columns: np.ndarray, flat: float) -> tuple[np.ndarray, np.ndarray]:
    """Equilibration misses slow drifts of scale along a chain. A true null vector survives being made the scale."""
    fewest = vectors, columns
    for _ in range(4):
        sizes = (abs(vectors) / abs(vectors).max(axis=1, keepdims=True)).max(axis=0, initial=0)
        if not np.any((sizes > 1e-9) & (sizes < 1e-3)):  # each entry plainly moves or plainly does not
            break
        columns = columns * sizes.clip(1e-6)
        if len(vectors := _null_vectors(a, columns, flat)) < len(fewest[0]):
            fewest = vectors, columns
    return fewest


def _null_vectors(a: Any, columns: np.ndarray, flat: float) -> np.ndarray:
    a = scaled(a, 1.0, columns)
    values, vectors = _least_singular(scaled(a, _inverse(_norms(a, 1)), 1.0), flat)
    return vectors[values < flat]


def _least_singular(a: Any, flat: float) -> tuple[np.ndarray, np.ndarray]:
    """Singular values and right vectors: all, or the least by inverse iteration. A value is never too small."""
    m, n = a.shape
    if n <= DENSE:
        return _ritz(a, np.eye(n))
    shifts = 1e-13 * (1 + _norms(a, 0) ** 2)
    if not (affordable := can_augment(a)) or can_square(a):
        factors = splu((a.T @ a + sparse.diags_array(shifts)).tocsc(), **SYMMETRIC)
        values, vectors = _iterate(a, lambda x: x - factors.solve(a.T @ (a @ x)), 6)
        if np.all((values < flat) | (values > RESOLVED)):
            return values, vectors
        if not affordable:  # what is left of weak directions in a null vector cannot be told from it
            return np.where(values < UNRESOLVED, 0, values), vectors
    # An early pivot in a full row would fill all others. So those go last, at the accuracy of the normal equations.
    full = np.diff(a.tocsc().indptr) > 10 * np.sqrt(m + n)
    matrix = saddle_point(sparse.diags_array(np.where(full, shifts / flat, flat)), a, np.full(m, flat))
    solve = pivoted_solver(scaled(matrix, np.r_[np.where(full, flat**2, 1), np.ones(m)], 1.0), n)
    return _iterate(a, lambda x: x - solve(np.vstack([0 * x, a @ x]))[:n], 4)


def _iterate(a: Any, inverse: Callable[[np.ndarray], np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    basis = np.random.default_rng(0).normal(size=(a.shape[1], SOUGHT))
    for _ in range(count):
        basis = np.linalg.qr(inverse(basis)).Q
    return _ritz(a, basis)


def _ritz(a: Any, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values are relative to the length of a column, which is above one in a tall matrix."""
    r = triangle(a, basis)
    _, values, vectors = np.linalg.svd(np.vstack([r, np.zeros((basis.shape[1] - len(r), basis.shape[1]))]))
    vectors = vectors @ basis.T
    return values / np.maximum(np.linalg.norm(vectors * _norms(a, 0), axis=1), 1), vectors
