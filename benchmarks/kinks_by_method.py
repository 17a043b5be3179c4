"""`admm` beside the interior point on costs with kinks: the measurements behind the choice that `auto` makes."""

import numpy as np

import caspar as cp
from benchmarks.measuring import timed

PATIENCE = 10.0


def regressions(rng):
    def design(rows, columns, shared=0.0, decades=0.0):
        a = rng.normal(size=(rows, columns)) + shared * rng.normal(size=(rows, 1))
        u, s, vt = np.linalg.svd(a, full_matrices=False)
        return u * (s * np.logspace(0, -decades, len(s))) @ vt

    def fit(a, penalty=lambda x: cp.Sum(abs(x)), share=0.02):
        x, y = cp.Symbol("x", a.shape[1]), a[:, :10] @ rng.normal(size=10)
        y += 0.05 * y.std() * rng.normal(size=len(a))
        return cp.least_squares(a @ x - y) + share * np.median(abs(a.T @ y)) * penalty(x)

    yield "Lasso, 2,000 × 100", fit(design(2000, 100))
    yield "Lasso, 200 × 500", fit(design(200, 500), share=0.3)
    yield "Lasso, 200 × 500, nearly interpolating", fit(design(200, 500), share=1e-3)
    yield "Lasso, 500 × 100, condition number 1e4", fit(design(500, 100, decades=4), share=1e-4)
    yield "Lasso, 200 × 500, correlations of 0.96", fit(design(200, 500, shared=5), share=1e-3)
    yield "Lasso, 500 × 100, units from 1e-3 to 1e3", fit(design(500, 100) * 10 ** rng.uniform(-3, 3, 100))
    yield "Lasso, 1,000 × 2,500", fit(design(1000, 2500), share=0.5)
    yield "Group lasso, 200 × 500", fit(design(200, 500), lambda x: cp.Sum(cp.norm(x.reshape(-1, 5), axis=1)), 0.5)
    yield "Fused lasso, 200 × 500", fit(design(200, 500), lambda x: cp.Sum(abs(x)) + cp.Sum(abs(cp.diff(x))), 0.2)
    a, x = design(500, 100), cp.Symbol("x", 100)
    margins = np.sign(a[:, :10].sum(1) + rng.normal(size=500)) * (a @ x)
    yield "L1 logistic regression, 500 × 100", cp.Sum(np.logaddexp(0, -margins)) + 3 * cp.Sum(abs(x))
    yield "Support vector machine, 500 × 100", cp.Sum(cp.maximum(1 - margins, 0)) + x @ x
    yield "L1 regression, 500 × 100", cp.Sum(abs(a @ x - rng.normal(size=500)))


def signals(rng, sides):
    x, series = cp.Symbol("x", 2000), rng.normal(size=20).repeat(100) + 0.3 * rng.normal(size=2000)
    yield "Total variation, 2,000", cp.least_squares(x - series) + 5 * cp.Sum(abs(cp.diff(x)))
    yield "L1 trend, 2,000", cp.least_squares(x - series) + 50 * cp.Sum(abs(cp.diff(cp.diff(x))))
    for side in sides:
        x = cp.Symbol("x", (side, side))
        image = np.kron(rng.random((8, 8)), np.ones((side // 8,) * 2)) + 0.1 * rng.normal(size=x.shape)
        down, across, fit = x[1:] - x[:-1], x[:, 1:] - x[:, :-1], cp.least_squares(x - image)
        yield f"Total variation, {side}²", fit + 0.1 * (cp.Sum(abs(down)) + cp.Sum(abs(across)))
        if side <= 128:
            yield f"Isotropic total variation, {side}²", fit + 0.1 * cp.Sum(cp.hypot(down[:, :-1], across[:-1]))


def by_method(target, sides=(64, 128, 256)):
    rng = np.random.default_rng(0)
    for name, cost in (*regressions(rng), *signals(rng, sides)):
        row = {"Problem": name, "auto": cp.Problem(cost).compile(target=target).method}
        for method in ("admm", "interior-point"):
            solver = cp.Problem(cost).compile(target=target, method=method)
            seconds, result = timed(lambda solver=solver: solver.solve(time_limit=PATIENCE))
            row |= {
                f"{method}, iterations": result.nit,
                f"{method}, ms": 1e3 * seconds if result.success else result.status,
            }
        yield row
