"""The chain rule across the stages of `Partials`, on the host. Dense matrices stay whole, and BLAS multiplies them.

No zero is stored in a sparse factor, so a branch that is not taken passes on no NaN.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import count, pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy import sparse

#: From this share of entries on, and from so many, a matrix is quicker to work with as an array.
FULL, LARGE = 0.1, 20_000
#: Rows of a tall matrix to scale and multiply at a time, so that they stay in the cache.
ROWS_AT_ONCE = 1024


class Block(NamedTuple):
    """left @ matrix, in some ascending columns. `left` is sparse."""

    left: Any
    matrix: np.ndarray
    columns: np.ndarray


class Jacobian:
    """A sparse matrix, plus dense blocks by their numbers."""

    def __init__(self, entries: Any, blocks: Mapping[int, Block] | None = None) -> None:
        self.entries, self.blocks = entries, blocks or {}

    def __add__(self, other: Jacobian) -> Jacobian:
        blocks = dict(self.blocks)
        for k, block in other.blocks.items():
            blocks[k] = block._replace(left=block.left + blocks[k].left) if k in blocks else block
        return Jacobian(self.entries + other.entries, blocks)

    def after(self, left: Any) -> Jacobian:
        """left @ self, for a sparse matrix."""
        blocks = {k: block._replace(left=left @ block.left) for k, block in self.blocks.items()}
        return Jacobian(left @ self.entries, {k: block for k, block in blocks.items() if block.left.nnz})

    def after_dense(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """matrix @ self, in the columns that are not zero; and which those are."""
        entries, blocks = self.entries, self.blocks.values()
        columns = np.unique(np.concatenate([entries.indices, *(block.columns for block in blocks)]))
        if not blocks and _is_identity(entries[:, columns]):
            return matrix, columns
        product = matrix @ entries[:, columns] if entries.nnz else np.zeros((len(matrix), len(columns)))
        for block in blocks:
            product[:, _span(columns.searchsorted(block.columns))] += _triple_product(matrix, block.left, block.matrix)
        if not np.isfinite(product).all():
            product = (sparse.csr_array(matrix) @ self.sparse()[:, columns]).toarray()
        return product, columns

    def sparse(self) -> Any:
        total = self.entries
        for left, matrix, columns in self.blocks.values():
            rows = np.flatnonzero(np.diff(left.indptr))
            own = sparse.coo_array(left[rows] @ matrix)
            total = total + sparse.csr_array((own.data, (rows[own.row], columns[own.col])), shape=total.shape)
        return total

    def array_if_full(self) -> Any:
        """Or else a sparse matrix. An array may be a view of the model's data."""
        entries, blocks = self.entries, list(self.blocks.values())
        filled = entries.nnz + sum(np.count_nonzero(np.diff(x.left.indptr)) * len(x.columns) for x in blocks)
        if filled < max(FULL * entries.shape[0] * entries.shape[1], LARGE):
            return self.sparse()
        if blocks and len(blocks[0].columns) == entries.shape[1]:
            left, matrix, _ = blocks.pop(0)
            total = matrix if not blocks and not entries.nnz and _is_identity(left) else left @ matrix
        else:
            total = np.zeros(entries.shape)
        for left, matrix, columns in blocks:
            for rows in _row_spans(len(total)):
                total[rows, _span(columns)] += left[rows] @ matrix
        if entries.nnz:
            own = entries.tocoo()
            total[own.coords] += own.data
        return total


def chain_rule(parts: Mapping[str, np.ndarray], name: str = "first") -> Jacobian:
    """The Jacobian of the last stage."""
    starts, stored = parts["starts"].astype(int), parts[name] != 0
    places = tuple(parts[axis][stored].astype(int) for axis in ("rows", "columns"))
    partials = sparse.csr_array((parts[name][stored], places), shape=(starts[-1], starts[-1]))
    spans = [slice(*ends) for ends in pairwise(starts)]
    jacobians, dense = [Jacobian(sparse.eye_array(starts[1], format="csr"))], list(enumerate(_dense_partials(parts)))
    for span in spans[1:]:
        own, size = partials[span], span.stop - span.start
        nothing = sparse.csr_array((size, starts[1]))
        read = np.flatnonzero(np.bincount(starts.searchsorted(own.indices, "right") - 1))
        jacobian = sum((jacobians[k].after(own[:, spans[k]]) for k in read if k < len(jacobians)), Jacobian(nothing))
        for number, (rows, matrix, columns) in dense:
            if span.start <= rows[0] < span.stop:
                k = starts.searchsorted(columns[0], "right") - 1
                inner = jacobians[k].after(_picking(columns - starts[k], starts[k + 1] - starts[k]))
                block = Block(_picking(rows - span.start, size).T.tocsr(), *inner.after_dense(matrix))
                jacobian += Jacobian(nothing, {number: block})
        loop = own[:, span]
        while loop.nnz:  # a recurrence: 1 + L + L² + ... = (1 + L)(1 + L²)(1 + L⁴)...
            jacobian, loop = jacobian + jacobian.after(loop), loop @ loop
        jacobians.append(jacobian)
    return jacobians[-1]


def _dense_partials(parts: Mapping[str, np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each matrix at each place where it stands, between the numbers of its rows and of its columns."""
    for name in takewhile(parts.__contains__, (f"matrix {k}" for k in count())):
        start, m, n, *strides = parts[f"{name} layout"].astype(int).tolist()
        if m and n:
            flat = parts[name][start:]
            matrix = as_strided(flat, (m, n), [stride * flat.strides[0] for stride in strides], writeable=False)
            rows, columns = parts[f"{name} rows"].reshape(-1, m), parts[f"{name} columns"].reshape(-1, n)
            yield from ((i, matrix, j) for i, j in zip(rows.astype(int), columns.astype(int)))


def _triple_product(a: np.ndarray, middle: Any, b: np.ndarray) -> np.ndarray:
    """a @ middle @ b. The Hessian of a regression is bᵀ·diag(d)·b, which takes half the work if d ≥ 0."""
    mirrored = (a.T.shape, a.T.strides, a.ctypes.data) == (b.shape, b.strides, b.ctypes.data)
    d = middle.diagonal()
    symmetric = mirrored and np.count_nonzero(d > 0) == middle.nnz
    product = np.zeros((len(a), b.shape[1]))
    with np.errstate(all="ignore"):
        for rows in _row_spans(a.shape[1]):
            part = np.sqrt(d[rows, None]) * b[rows] if symmetric else middle[rows] @ b
            product += (part.T if symmetric else a[:, rows]) @ part
    return product


def _row_spans(rows: int) -> Iterator[slice]:
    return (slice(start, start + ROWS_AT_ONCE) for start in range(0, rows, ROWS_AT_ONCE))


def _span(places: np.ndarray) -> Any:
    """Ascending places, as a slice if they have no gap."""
    return slice(places[0], places[-1] + 1) if len(places) and places[-1] - places[0] < len(places) else places


def _picking(places: np.ndarray, size: int) -> Any:
    """The matrix that picks some entries of a vector."""
    return sparse.csr_array((np.ones(len(places)), places, np.arange(len(places) + 1)), shape=(len(places), size))


def _is_identity(a: Any) -> bool:
    return a.shape[0] == a.shape[1] == a.nnz and bool((a.diagonal() == 1).all())
