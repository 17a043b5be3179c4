"""The smaller convex quadratic programmes of Maros and Mészáros, beside PIQP. Both have their default settings.

Costs and violations are evaluated here in NumPy. The reference cost is PIQP's at tolerances of 1e-11, where it reaches
them, and at its defaults elsewhere.
"""

import math
import os
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import scipy.io
import scipy.sparse as sp

import caspar as cp
from benchmarks.measuring import timed

REPEATS = 3
#: Where PIQP is off. S268 is a sum of squares that vanishes at the feasible point (1, 2, -1, 3, -4).
EXACT = {"S268": 0.0}
#: By the number of unknowns and rows together.
SIZES = {"Under 300": (0, 300), "300 to 3,000": (300, 3000), "3,000 or more": (3000, math.inf), "All": (0, math.inf)}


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

    def reaches(self, x, cost):
        """Whether x is feasible and has this cost, to 1e-6. That is relative, unless the cost is below one."""
        if x is None or max(self.violation(x), np.max(abs(x - x.clip(self.lower, self.upper)))) > 1e-6:
            return False
        return bool(abs(self.cost(x) - cost) <= 1e-6 * max(abs(cost), 1))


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


class Run(NamedTuple):
    """Pairs are Caspar's and PIQP's. Caspar's `seconds` are of a whole call, after its compile and first set-up."""

    name: str
    size: int
    solved: tuple[bool, bool]
    iterations: tuple[int, int]
    seconds: tuple[float, float]
    compile: float
    setup: float

    @property
    def ratio(self):
        return self.seconds[0] / self.seconds[1]


def run(data, name, target):
    qp = read(data, name)
    compiling, solver = timed(lambda: problem_of(qp).compile(target, options={"threads": 1}))
    setup = solver.solve().seconds.setup
    ours, result = timed(solver.solve, REPEATS)
    theirs, point, iterations = by_piqp(qp)
    references = (qp.cost(x) for x in (by_piqp(qp, 1e-11)[1], point) if x is not None)
    cost = EXACT.get(name, next(references, math.nan))
    solved = result.success and qp.reaches(result.x, cost), qp.reaches(point, cost)
    return Run(name, sum(qp.A.shape), solved, (result.nit, iterations), (ours, theirs), compiling, setup)


def outcomes(runs, solver):
    k = ("Caspar", "PIQP").index(solver)
    return {
        "Solver": solver,
        "Missed": ", ".join(x.name for x in runs if not x.solved[k]) or "none",
        "Iterations": geometric_mean(max(x.iterations[k], 1) for x in runs),
    }


def beside_piqp(target, only=None):
    """Means are geometric, and over every problem, solved or not. Ratios are to PIQP's set-up plus solve."""
    data = os.environ["CASPAR_DATA"]
    runs = [run(data, name, target) for name in only or names(data)]
    for title, (least, most) in SIZES.items():
        if not (own := [x for x in runs if least <= x.size < most]):
            continue
        group = {"Unknowns and rows": title, "Problems": len(own)}
        yield group | outcomes(own, "PIQP")
        times = {
            "Time over PIQP's": geometric_mean(x.ratio for x in own),
            "Worst": max(x.ratio for x in own),
            "With the first set-up": geometric_mean(x.ratio + x.setup / x.seconds[1] for x in own),
            "Median set-up, ms": 1e3 * median(x.setup for x in own),
            "Median compile, s": median(x.compile for x in own),
        }
        yield group | outcomes(own, "Caspar") | times
