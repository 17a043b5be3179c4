"""The matrix operations of stages, on the host. `compiler/codegen/factorisations.py` stages the same results."""

from __future__ import annotations

import numpy as np
from scipy.linalg import blas, lapack

from caspar.ir.factorisations import ASYMMETRY, LEAST_PIVOT, Factorisation, Job, MatrixOperation, Note


def run(operation: MatrixOperation, operand: np.ndarray, out: np.ndarray) -> None:
    """`out` holds the sum of the stage's rules, and receives the result."""
    of, n = operation.of, operation.of.n
    for k, given in enumerate(operand[: of.count * n * n].reshape(-1, n, n)):
        notes = slice(of.notes(k), of.notes(k + 1))
        if operation.job is Job.FACTORISE:
            out[k * n * n : (k + 1) * n * n] = _factorise(of, given, out[notes]).ravel()
            continue
        b = out.reshape(of.count, n, out.size // (of.count * n))[k]
        if not b.size or (operation.gated and not b.any()):
            continue
        match operation.job:
            case Job.FACTOR:
                b[...] = given
            case Job.INVERT if operand[notes][Note.INDEFINITE] and not of.inverts_any:
                b[...] = np.nan
            case Job.INVERT:
                b[...] = _solve(given, operand[notes], np.eye(n), transposed=True)
            case Job.SOLVE if of.lower:
                b[...] = blas.dtrsm(1, given, b, lower=True, trans_a=operation.transposed)
            case Job.SOLVE:
                b[...] = _solve(given, operand[notes], b, operation.transposed)
            case Job.PERTURB:
                for change in b.reshape(n, n, -1).transpose(2, 0, 1):
                    change[...] = _perturb(given, np.tril(change), operation.transposed)


def _factorise(of: Factorisation, a: np.ndarray, notes: np.ndarray) -> np.ndarray:
    diagonal = np.diag(a)
    root = np.sqrt(abs(diagonal))
    symmetric = of.lower or bool((abs(a - a.T) <= ASYMMETRY * np.outer(root, root)).all())
    definite, factor = False, a
    if symmetric or of.checks_pivots:
        factor, failed = lapack.dpotrf(a if of.lower else a / 2 + a.T / 2, lower=True, clean=True)
        definite = not failed and bool((np.diag(factor) > 0).all())
    if of.lower:
        return factor if definite else np.tril(np.full_like(a, np.nan))
    if definite and symmetric and (np.diag(factor) ** 2 > LEAST_PIVOT * diagonal).all():
        notes[Note.CHOLESKY], notes[Note.LOGARITHM] = True, 2 * np.log(np.diag(factor)).sum()
        return factor
    notes[Note.INDEFINITE] = not definite and (symmetric or not (of.checks_pivots and _has_positive_pivots(a)))
    factor, swaps, _ = lapack.dgetrf(a)
    notes[Note.LOGARITHM] = np.log(abs(np.diag(factor))).sum()
    notes[Note.NEGATIVE] = ((np.diag(factor) < 0).sum() + (swaps != np.arange(of.n)).sum()) % 2
    notes[len(Note) :] = swaps
    return factor.T


def _has_positive_pivots(a: np.ndarray) -> bool:
    while a.size and a[0, 0] > 0:
        a = a[1:, 1:] - np.outer(a[1:, 0] / a[0, 0], a[0, 1:])
    return not a.size


def _solve(factor: np.ndarray, notes: np.ndarray, b: np.ndarray, transposed: bool) -> np.ndarray:
    if notes[Note.CHOLESKY]:
        return lapack.dpotrs(factor.T, b)[0]
    return lapack.dgetrs(factor.T, notes[len(Note) :].astype(np.int32), b, trans=transposed)[0]


def _perturb(factor: np.ndarray, b: np.ndarray, adjoint: bool) -> np.ndarray:
    """L·Φ(L⁻¹·B·L⁻ᵀ) for a symmetric B, where Φ keeps the lower triangle and halves the diagonal; or its adjoint."""
    b = np.tril(factor.T @ b) if adjoint else b
    b = b + np.tril(b, -1).T
    for _ in range(2):
        b = blas.dtrsm(1, factor, b, lower=True, trans_a=adjoint).T
    b = np.tril(b) - np.diag(np.diag(b)) / 2
    return b if adjoint else np.tril(factor @ b)
