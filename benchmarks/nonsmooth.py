"""Costs with kinks, as written, beside cvxpy with the quickest of its open solvers that is as accurate.

Each side's time is that of a second call with its set-up: `Problem(...).solve()` from a compiled cache for Caspar, and
canonicalisation and solve for cvxpy. Both include writing the model. Costs are evaluated here in NumPy.
"""

import warnings
from types import SimpleNamespace

import numpy as np

import caspar as cp
from benchmarks.measuring import timed

#: A solver counts if its cost is this near to the least that any has found. Each has so many seconds.
ACCURACY, PATIENCE = 1e-6, 2.0
SOLVERS = {
    "CLARABEL": {"time_limit": PATIENCE},
    "HIGHS": {"time_limit": PATIENCE},
    "PIQP": {},
    "OSQP": {"eps_abs": 1e-7, "eps_rel": 1e-7, "time_limit": PATIENCE, "max_iter": 10**6},
    "SCS": {"eps_abs": 1e-7, "eps_rel": 1e-7, "time_limit_secs": PATIENCE},
}
NUMPY = SimpleNamespace(abs=abs, sum=np.sum, max=np.max, maximum=np.maximum, sum_squares=lambda a: np.sum(a**2))


def problems(size=1):
    """By name: the unknown's shape, the cost, and the constraints, for any library `m`."""
    rng, rows = np.random.default_rng(0), 1000 * size
    a = rng.normal(size=(rows, 20))
    y = a @ rng.normal(size=20) + rng.standard_t(3, rows)
    returns = rng.normal(5e-4, 0.01, (rows, 30)) + rng.normal(0, 0.01, (rows, 1))
    wide = rng.normal(size=(200 * size, 500))
    seen = wide[:, :10] @ rng.normal(size=10) + 0.1 * rng.normal(size=len(wide))
    series = rng.normal(size=20).repeat(100 * size).cumsum() / 50 + rng.normal(size=2000 * size)
    image = np.kron(rng.random((8, 8)), np.ones((8, 8))) + 0.1 * rng.normal(size=(64, 64))

    def variation(m, x):
        edges = m.sum(m.abs(x[1:] - x[:-1])) + m.sum(m.abs(x[:, 1:] - x[:, :-1]))
        return 0.5 * m.sum_squares(x - image) + 0.1 * edges

    def trend(m, x):
        return 0.5 * m.sum_squares(x - series) + 50 * m.sum(m.abs(x[2:] - 2 * x[1:-1] + x[:-2]))

    def none(m, x):
        return []

    return {
        f"L1 regression, {rows:,} × 20": (20, lambda m, x: m.sum(m.abs(a @ x - y)), none),
        f"Minimax, {rows:,} × 20": (20, lambda m, x: m.max(m.abs(a @ x - y)), none),
        f"CVaR, {rows:,} × 30": (
            31,
            lambda m, x: x[30] + m.sum(m.maximum(-returns @ x[:30] - x[30], 0)) / (0.05 * rows),
            lambda m, x: [m.sum(x[:30]) == 1, x[:30] >= 0],
        ),
        f"Quantile, {rows:,} × 20": (20, lambda m, x: m.sum(m.maximum(0.9 * (a @ x - y), -0.1 * (a @ x - y))), none),
        f"Lasso, {len(wide):,} × 500": (500, lambda m, x: m.sum_squares(wide @ x - seen) + 9 * m.sum(m.abs(x)), none),
        f"L1 trend, {len(series):,}": (len(series), trend, none),
        "Total variation, 64 × 64": ((64, 64), variation, none),
    }


def by_caspar(shape, cost, constraints, target, method="auto"):
    x = cp.Symbol("x", shape)
    result = cp.Problem(cost(NUMPY, x), constraints(NUMPY, x)).solve(target=target, method=method, time_limit=PATIENCE)
    return result, result[x]


def by_cvxpy(shape, cost, constraints, solver):
    import cvxpy

    x = cvxpy.Variable(shape)
    with warnings.catch_warnings(action="ignore"):
        try:
            cvxpy.Problem(cvxpy.Minimize(cost(cvxpy, x)), constraints(cvxpy, x)).solve(solver, **SOLVERS[solver])
        except cvxpy.SolverError:
            return None
    return x.value


def best_of_three(call):
    seconds, answer = timed(call)
    return min(seconds, timed(call, 2)[0]) if seconds < 0.5 else seconds, answer


def beside_cvxpy(target):
    for name, problem in problems().items():
        first, _ = timed(lambda problem=problem: by_caspar(*problem, target))
        ours, (result, point) = best_of_three(lambda problem=problem: by_caspar(*problem, target))
        runs = {s: best_of_three(lambda s=s, problem=problem: by_cvxpy(*problem, s)) for s in SOLVERS}
        costs = {s: problem[1](NUMPY, x) for s, (_, x) in runs.items() if x is not None}
        cost = problem[1](NUMPY, point)
        least = min(cost, costs["CLARABEL"])
        best = min((s for s in costs if abs(costs[s] / least - 1) <= ACCURACY), key=lambda s: runs[s][0])
        yield {
            "Problem": name,
            "Method": result.method if result.success and cost / least - 1 <= ACCURACY else "failed",
            "Iterations": result.nit,
            "First call, s": first,
            "Second call, ms": 1e3 * ours,
            "cvxpy, ms": 1e3 * runs[best][0],
            "Its solver": best,
            "Ratio": runs[best][0] / ours,
        }
