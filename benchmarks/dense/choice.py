"""The linear solver that `auto` takes for least squares, beside each of the others."""

import numpy as np

import caspar as cp
from benchmarks.measuring import timed

random = np.random.default_rng(0)


def chain(steps):
    x, seen = cp.Symbol("x", (steps, 4)), np.sin(0.1 * np.arange(steps))[:, None] + random.normal(0, 0.02, (steps, 2))
    rate = cp.concatenate([x[:-1, 2:], -cp.sin(x[:-1, :2])], axis=1)
    return cp.least_squares((x[1:] - x[:-1] - 0.1 * rate) / 0.005) + cp.least_squares((x[:, :2] - seen) / 0.02)


def ranges(points, pairs):
    truth, (a, b) = random.normal(size=(points, 3)), random.integers(points, size=(2, pairs))
    x, b = cp.Symbol("x", value=truth + random.normal(0, 0.05, truth.shape)), (a + 1 + b % (points - 1)) % points
    measured = np.linalg.norm(truth[a] - truth[b], axis=1) + random.normal(0, 0.01, pairs)
    return cp.least_squares(cp.norm(x[a] - x[b], axis=1) - measured) + cp.least_squares(0.1 * (x - x.value))


def regression(rows, columns):
    x, w = random.normal(size=(rows, columns)) + random.normal(size=(rows, 1)), cp.Symbol("w", columns)
    y = np.tanh(x @ random.normal(size=columns) / columns**0.5 / 2) + random.normal(0, 0.01, rows)
    return cp.least_squares(cp.tanh(x @ w) - y) + cp.least_squares(0.1 * w)


def deconvolution(n):
    x, kernel = cp.Symbol("x", n), np.exp(-(np.linspace(-2, 2, 41) ** 2))
    blurred = np.convolve(random.normal(size=n), kernel, "valid")
    return cp.least_squares(np.convolve(x, kernel, "valid") - blurred) + cp.least_squares(0.01 * x)


MODELS = {
    "A chain of 6 states": lambda: chain(6),
    "A chain of 21 states": lambda: chain(21),
    "Ranges among 12 points": lambda: ranges(12, 2000),
    "Ranges among 100 points": lambda: ranges(100, 5000),
    "Regression, 200 × 25": lambda: regression(200, 25),
    "Regression, 10,000 × 15": lambda: regression(10_000, 15),
    "Regression, 2,000 × 200": lambda: regression(2000, 200),
    "Regression, 200 × 2,000": lambda: regression(200, 2000),
    "Deconvolution of 1,000": lambda: deconvolution(1000),
}


def beside(target):
    for name, model in MODELS.items():
        problem, row = cp.Problem(model()), {"Model": name}
        for linear_solver in ("auto", "qr", "cholesky", "ldlt", "pcg"):
            try:
                solver = problem.compile(target=target, options={"linear_solver": linear_solver})
            except cp.ModelError:
                continue
            if not (result := solver.solve(time_limit=3)).success:
                row[f"{linear_solver}, ms"] = result.status
                continue
            row.setdefault("auto takes", result.linear_solver)
            row[f"{linear_solver}, ms"] = 1e3 * timed(solver.solve, 1 if result.seconds.solve > 0.1 else 10)[0]
        yield row
