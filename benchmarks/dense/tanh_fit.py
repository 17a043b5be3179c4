"""A fit of tanh(X w) with 20,000 rows and 1,000 unknowns, beside Gauss-Newton written in PyTorch."""

import numpy as np

import caspar as cp
from benchmarks.measuring import timed

ROWS, COLUMNS = 20_000, 1_000


def data():
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, COLUMNS)) / COLUMNS**0.5
    return x, np.tanh(x @ random.normal(size=COLUMNS)) + random.normal(0, 0.01, ROWS)


def solver_for(x, y, target, dtype):
    return cp.Problem(cp.least_squares(cp.tanh(x @ cp.Symbol("w", COLUMNS)) - y)).compile(target=target, dtype=dtype)


def gauss_newton(x, y):
    """Until a step gains less than 1e-9 of the cost. Returns that cost, and the number of steps."""
    import torch

    w, last = torch.zeros_like(x[0]), np.inf
    for steps in range(100):
        fitted = torch.tanh(x @ w)
        r = fitted - y
        if last - (cost := 0.5 * float(r @ r)) < 1e-9 * cost:
            return cost, steps
        jacobian, last = (1 - fitted**2)[:, None] * x, cost
        w -= torch.cholesky_solve((jacobian.T @ r)[:, None], torch.linalg.cholesky(jacobian.T @ jacobian))[:, 0]
    raise RuntimeError("Gauss-Newton did not converge")


def beside(target):
    import torch

    x, y = data()
    tensors = [torch.as_tensor(array, device=target) for array in (x, y)]
    theirs, (cost, steps) = timed(lambda: gauss_newton(*tensors), 5 if target == "cuda" else 2)
    yield {"Solver": "Gauss-Newton in PyTorch", "Solve, ms": 1e3 * theirs, "Steps": steps, "Cost": f"{cost:.9f}"}
    for dtype in ("float64", "float32"):
        compiling, solver = timed(lambda dtype=dtype: solver_for(x, y, target, dtype))
        first, (ours, result) = timed(solver.solve)[0], timed(solver.solve, 5 if target == "cuda" else 2)
        assert result.success
        yield {
            "Solver": f"Caspar, {dtype}",
            "Solve, ms": 1e3 * ours,
            "Steps": result.nit,
            "Cost": f"{result.cost:.9f}",
            "First solve, ms": 1e3 * first,
            "Compile, s": compiling,
        }
