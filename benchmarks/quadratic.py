"""The smaller convex quadratic programmes of Maros and Mészáros, beside PIQP. Both have their default settings.

Costs and violations are evaluated here in NumPy. The reference cost is PIQP's at tolerances of 1e-11, where it reaches
them.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
import scipy.sparse as sp

import caspar as cp
from benchmarks.measuring import timed

REPEATS = 5


class Programme(NamedTuple):
    """Minimise ½ xᵀPx + qᵀx + r, with low <= Ax <= high and lower <= x <= upper."""

    P: sp.csr_array
    q: np.ndarray
    r: float
    A: sp.csr_array
    low: np.ndarray
    high: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def cost(self, x):
        return 0.5 * x @ (self.P @ x) + self.q @ x + self.r

    def violation(self, x):
        """The most by which a row is off, relative to the size of its terms if that is above one."""
        rows = self.A @ x
        return np.max(abs(rows - rows.clip(self.low, self.high)) / np.maximum(abs(self.A) @ abs(x), 1), initial=0)


def names(data):
    return sorted(path.stem for path in Path(data, "qp").glob("*.mat"))


def read(data, name):
    found = scipy.io.loadmat(Path(data, "qp", f"{name}.mat"))
    P, A = (sp.csr_array(found[key].astype(float)) for key in "PA")
    q, r, low, high = (found[key].astype(float).ravel() for key in "qrlu")
    low, high, m = np.where(low > -1e19, low, -np.inf), np.where(high < 1e19, high, np.inf), A.shape[0] - len(q)
    return Programme(P, q, r[0], A[:m], low[:m], high[:m], low[m:], high[m:])


def problem_of(qp):
    x, equal = cp.Symbol("x", len(qp.q), lower=qp.lower, upper=qp.upper), qp.low == qp.high
    above, below = ~equal & np.isfinite(qp.low), ~equal & np.isfinite(qp.high)
    rows = [qp.A[equal] @ x == qp.low[equal]] if equal.any() else []
    rows += [qp.A[above] @ x >= qp.low[above]] if above.any() else []
    rows += [qp.A[below] @ x <= qp.high[below]] if below.any() else []
    return cp.Problem(0.5 * x @ (qp.P @ x) + qp.q @ x + qp.r, rows)


def by_piqp(qp, tolerance=None):
    """The time of its set-up and solve, its point if it solved the problem, and its iterations."""
    import piqp

    equal = qp.low == qp.high
    P, A, G = (sp.csc_matrix(matrix) for matrix in (qp.P, qp.A[equal], qp.A[~equal]))
    arguments = P, qp.q, A, qp.low[equal], G, qp.low[~equal], qp.high[~equal], qp.lower, qp.upper

    def solve():
        solver = piqp.SparseSolver()
        for name in ("eps_abs", "eps_rel", "eps_duality_gap_abs", "eps_duality_gap_rel") if tolerance else ():
            setattr(solver.settings, name, tolerance)
        solver.setup(*arguments)
        return solver.solve() == piqp.PIQP_SOLVED, solver

    seconds, (solved, solver) = timed(solve, 1 if tolerance else REPEATS)
    return seconds, np.array(solver.result.x) if solved else None, solver.result.info.iter
