"""A matrix product beside NumPy's, and a factorisation of low rank beside SciPy and alternating least squares."""

import numpy as np
from scipy import optimize

import caspar as cp
from benchmarks.measuring import at_its_best, timed


def products(target):
    for n in (100, 600, 2000):
        a, b = np.random.default_rng(0).normal(size=(2, n, n))
        left, right = cp.Parameter("left", (n, n)), cp.Parameter("right", (n, n))
        compiling, f = timed(lambda x=left, y=right: cp.function([x, y], x @ y, target=target))
        repeats = max(10**10 // n**3 // 4, 3)
        theirs, expected = timed(lambda a=a, b=b: a @ b, min(repeats, 300))
        timed(lambda: np.sin(np.ones(10**7)), 3)  # until the threads of NumPy's BLAS have stopped spinning
        ours, found = timed(lambda f=f, a=a, b=b: f(a, b), min(repeats, 300))
        np.testing.assert_allclose(found, expected, atol=1e-9)
        yield {"Size": n, "Caspar, ms": 1e3 * ours, "NumPy, ms": 1e3 * theirs, "Compile, s": compiling}


def by_lbfgs(data, u, v):
    def cost_and_gradient(x):
        a, b = x[: u.size].reshape(u.shape), x[u.size :].reshape(v.shape)
        r = a @ b.T - data
        return 0.5 * np.vdot(r, r), np.r_[(r @ b).ravel(), (r.T @ a).ravel()]

    start = np.r_[u.ravel(), v.ravel()]
    return optimize.minimize(cost_and_gradient, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-9}).fun


def by_turns(data, u, v):
    last = np.inf
    while True:
        u = np.linalg.solve(v.T @ v, v.T @ data.T).T
        v = np.linalg.solve(u.T @ u, u.T @ data).T
        if last - (cost := 0.5 * np.sum((u @ v.T - data) ** 2)) < 1e-9 * cost:
            return cost
        last = cost


def low_rank(target, m=500, n=300, rank=10):
    random = np.random.default_rng(0)
    data = random.normal(size=(m, rank)) @ random.normal(size=(rank, n)) + random.normal(0, 0.1, (m, n))
    start = random.normal(0, 0.1, (m, rank)), random.normal(0, 0.1, (n, rank))
    least = 0.5 * np.sum(np.linalg.svd(data, compute_uv=False)[rank:] ** 2)
    u, v = cp.Symbol("u", value=start[0]), cp.Symbol("v", value=start[1])
    compiling, solver = timed(lambda: cp.Problem(cp.least_squares(u @ v.T - data)).compile(target=target))
    first = timed(solver.solve)[0]
    solvers = {
        "Caspar": lambda: solver.solve().cost,
        "L-BFGS-B, with a gradient by hand": lambda: by_lbfgs(data, *start),
        "Alternating least squares in NumPy": lambda: by_turns(data, *start),
    }
    for name, solve in solvers.items():
        seconds, cost = (timed if name == "Caspar" else at_its_best)(solve, 5)
        own = {"First solve, ms": 1e3 * first, "Compile, s": compiling} if name == "Caspar" else {}
        yield {"Solver": name, "Solve, ms": 1e3 * seconds, "Excess cost": f"{abs(cost / least - 1):.0e}", **own}
