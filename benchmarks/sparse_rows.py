"""Linear least squares written with sparse matrices, filters and long sums, beside SciPy's direct solvers."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

import caspar as cp
from benchmarks.measuring import timed


def differences(n, order=1):
    weights = {1: [-1.0, 1], 2: [1.0, -2, 1]}[order]
    return sparse.diags_array(weights, offsets=range(order + 1), shape=(n - order, n), format="csr")


def by_band(matrix, right):
    normal = (matrix.T @ matrix).todia()
    return linalg.solveh_banded(normal.data[normal.offsets <= 0][::-1], matrix.T @ right, lower=True)


def trend(n=100_000):
    """Each model gives its cost, and SciPy's way to the minimum."""
    x, bending, y = cp.Symbol("x", n), 40 * differences(n, 2), np.random.default_rng(0).normal(size=n).cumsum()
    cost = cp.least_squares(bending @ x) + cp.least_squares(x - y)
    return cost, lambda: by_band(sparse.vstack([bending, sparse.eye_array(n)], "csr"), np.r_[np.zeros(n - 2), y])


def deconvolution(n=20_000, taps=51):
    x, random, kernel = cp.Symbol("x", n), np.random.default_rng(0), np.exp(-(np.linspace(-3, 3, taps) ** 2)) / 15
    y = random.normal(np.convolve(random.normal(size=n).cumsum(), kernel, "valid"), 0.01)
    cost = cp.least_squares(np.convolve(x, kernel, "valid") - y) + cp.least_squares(1e-3 * cp.diff(x))
    blur = sparse.diags_array(kernel, offsets=range(taps), shape=(len(y), n))
    return cost, lambda: by_band(sparse.vstack([blur, 1e-3 * differences(n)], "csr"), np.r_[y, np.zeros(n - 1)])


def levelling(side=300):
    """The mean fixes the gauge. SciPy holds one height, and shifts the result."""
    along, across = differences(side), sparse.eye_array(side)
    x, rises = cp.Symbol("x", side**2), sparse.vstack([sparse.kron(along, across), sparse.kron(across, along)], "csr")
    measured = np.random.default_rng(0).normal(size=rises.shape[0])

    def solve():
        free = rises[:, 1:]
        factors = splu((free.T @ free).tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        heights = np.r_[0, factors.solve(free.T @ measured)]
        return heights - heights.mean()

    return cp.least_squares(rises @ x - measured) + cp.least_squares(x.mean()), solve


def beside_scipy(target):
    models = {"A trend of 100,000": trend, "A filter of 51 taps on 20,000": deconvolution, "A grid of 300²": levelling}
    for name, model in models.items():
        cost, by_scipy = model()
        compiling, solver = timed(lambda cost=cost: cp.Problem(cost).compile(target=target))
        first, (again, result), (theirs, x) = timed(solver.solve)[0], timed(solver.solve, 3), timed(by_scipy, 3)
        assert result.success and np.isclose(result.cost, solver.solve(x, max_iter=1).initial_cost, 1e-8, 0)
        yield {
            "Model": name,
            "With set-up, ms": 1e3 * first,
            "Again, ms": 1e3 * again,
            "Compile, s": compiling,
            "SciPy, ms": 1e3 * theirs,
            "`pcg`, ms": by_conjugate_gradients(cost, target),
        }


def by_conjugate_gradients(cost, target):
    solver = cp.Problem(cost).compile(target=target, options={"linear_solver": "pcg"})
    seconds, result = timed(lambda: solver.solve(time_limit=5))
    return 1e3 * seconds if result.success else result.status
