"""Dense regressions beside NumPy, SciPy and scikit-learn. Caspar's time runs from the user's arrays to the answer.

It includes the copy of the data, the model and set-up, with the code in the cache.
"""

import warnings
from time import perf_counter

import numpy as np
from scipy import linalg, optimize, special

import caspar as cp
from benchmarks.measuring import at_its_best, timed

#: A peer's tolerance is tightened until its cost is within this share of the least, but for no more seconds than this.
ACCURACY, PATIENCE = 1e-12, 2.5


def measured(run):
    """The first call, which compiles, and the least of the later ones; with the answer."""
    first = timed(run)[0]
    seconds, answer = timed(run, 5)
    return {"Caspar, ms": 1e3 * seconds, "First call, s": first}, answer


def inverse_of_normal(jacobian):
    return linalg.cho_solve(linalg.cho_factor(jacobian.T @ jacobian, check_finite=False), np.eye(jacobian.shape[1]))


def gauss_newton(x, y, linearised):
    """By the normal equations, until a step gains less than 1e-12 of the cost."""
    w = np.zeros(x.shape[1])
    for _ in range(100):
        r, slopes = linearised(x @ w, y)
        jacobian = slopes[:, None] * x
        gradient, inverse = r @ jacobian, inverse_of_normal(jacobian)
        w -= (step := inverse @ gradient)
        if step @ gradient < ACCURACY * (r @ r):
            return w, inverse
    raise RuntimeError("Gauss-Newton did not converge")


def normal_equations(x, y):
    return (inverse := inverse_of_normal(x)) @ (y @ x), inverse


def huber(z, y, scale=0.2):
    root = np.sqrt(np.minimum(1, scale / abs(z - y)))
    return root * (z - y), root


def least_squares(target, rows=12_000, columns=300):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(rows, columns)), random.uniform(0.5, 2, rows)
    z, noise = x @ random.normal(size=columns) / columns**0.5, 0.1 * random.standard_t(5, rows)

    def saturated(z, y):
        return weights * (np.tanh(z) - y), weights / np.cosh(z) ** 2

    y, bent = z + noise, np.tanh(z) + noise
    cases = [
        ("Linear", lambda z: z - y, None, "lstsq and inv", lambda: (np.linalg.lstsq(x, y)[0], np.linalg.inv(x.T @ x))),
        ("Linear", lambda z: z - y, None, "Normal equations", lambda: normal_equations(x, y)),
        (
            "Weighted tanh",
            lambda z: weights * (cp.tanh(z) - bent),
            None,
            "Gauss-Newton",
            lambda: gauss_newton(x, bent, saturated),
        ),
        ("Huber's loss", lambda z: z - y, cp.Huber(0.2), "Gauss-Newton", lambda: gauss_newton(x, y, huber)),
    ]
    for name, residuals, loss, peer, theirs in cases:

        def ours(residuals=residuals, loss=loss):
            w = cp.Symbol("w", columns)
            result = cp.Problem(cp.least_squares(residuals(x @ w), loss)).solve(target=target)
            assert result.success
            return timed(lambda: result.covariance(w)), result

        (times, ((part, covariance), result)), (seconds, (w, expected)) = measured(ours), at_its_best(theirs, 3)
        yield {
            "Model": name,
            **times,
            "Of that, covariance": 1e3 * part,
            "Peer in NumPy": peer,
            "Peer, ms": 1e3 * seconds,
            "Ratio": times["Caspar, ms"] / (1e3 * seconds),
            "Difference, in standard errors": float(np.max(abs(result.x - w) / np.sqrt(expected.diagonal()))),
            "Of the covariance": float(abs(covariance - expected).max() / expected.max()),
        }


def design(rows, columns, physical):
    """The matrix, and a version of it in which effects are drawn. Physical columns are correlated, and off centre."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, columns))
    if not physical:
        return x, x
    x = 0.5 * x + 0.3 * random.normal(size=(rows, 10)) @ random.normal(size=(10, columns))
    return np.c_[np.ones(rows), ((x + random.normal(size=columns)) * 10 ** random.uniform(-2, 3, columns))[:, 1:]], x


def softmax_loss(z, y):
    powers = np.exp(z - (top := z.max(axis=1, keepdims=True)))
    sums = powers.sum(axis=1, keepdims=True)
    return np.sum(np.log(sums) + top) - np.vdot(y, z), powers / sums - y


#: Observations from the linear predictor, the cost as a formula, and by hand with its slopes.
FAMILIES = {
    "Logistic": (
        lambda z, random: 1.0 * (random.random(z.shape) < special.expit(2 * z)),
        lambda z, y: cp.Sum(np.logaddexp(0, z) - y * z),
        lambda z, y: (np.logaddexp(0, z).sum() - y @ z, special.expit(z) - y),
    ),
    "Poisson": (
        lambda z, random: 1.0 * random.poisson(np.exp(z / 2)),
        lambda z, y: cp.Sum(cp.exp(z) - y * z),
        lambda z, y: ((mean := np.exp(z)).sum() - y @ z, mean - y),
    ),
    "Softmax": (
        lambda z, random: np.eye(z.shape[1])[(z + random.gumbel(size=z.shape)).argmax(axis=1)],
        lambda z, y: cp.Sum(cp.logsumexp(z, axis=1)) - cp.Sum(y * z),
        softmax_loss,
    ),
}


def peers(family, x, y, ridge, by_hand):
    """Each takes a tolerance, and returns the coefficients."""
    from sklearn.linear_model import LogisticRegression, PoissonRegressor

    def scipy(tol):
        start, options = np.zeros(x.shape[1] * y[0].size), {"ftol": tol**2, "gtol": 0, "maxiter": 200}
        return optimize.minimize(by_hand, start, jac=True, method="L-BFGS-B", options=options).x

    def sklearn(solver):
        shared = {"solver": solver, "fit_intercept": False, "max_iter": 200 if solver == "lbfgs" else 15}
        if family == "Poisson":
            return lambda tol: PoissonRegressor(alpha=ridge / len(x), tol=tol, **shared).fit(x, y).coef_
        labels, strength = y.argmax(axis=1) if y.ndim > 1 else y, 1 / ridge if ridge else np.inf
        return lambda tol: LogisticRegression(C=strength, tol=tol, **shared).fit(x, labels).coef_.T

    solvers = {"Logistic": ["newton-cholesky", "newton-cg"], "Poisson": ["newton-cholesky"]}.get(family, ["newton-cg"])
    return {"SciPy's L-BFGS-B": scipy} | {f"scikit-learn's {name}": sklearn(name) for name in ["lbfgs", *solvers]}


def seconds_to_reach(peer, is_accurate):
    began = perf_counter()
    for tol in 10.0 ** np.arange(-4, -12, -1):
        seconds, w = timed(lambda tol=tol: peer(tol))
        if is_accurate(w):
            return min(seconds, at_its_best(lambda tol=tol: peer(tol), 1 + 2 * (seconds < 0.5))[0])
        if perf_counter() - began > PATIENCE:
            break
    return np.inf


def regression(target, family, physical, ridge, rows=20_000, columns=500):
    (x, plain), random, (draw, formula, loss) = (
        design(rows, columns, physical),
        np.random.default_rng(1),
        FAMILIES[family],
    )
    shape = (columns, 10) if family == "Softmax" else (columns,)
    y = draw(plain @ random.normal(size=shape) / columns**0.5, random)

    def ours():
        w = cp.Symbol("w", shape)
        cost = formula(x @ w, y)
        return cp.Problem(cost + ridge / 2 * cp.Sum(w**2) if ridge else cost).solve(target=target)

    def by_hand(w):
        cost, slopes = loss(x @ (w := w.reshape(shape)), y)
        return cost + ridge / 2 * np.vdot(w, w), ((slopes.T @ x).T + ridge * w).ravel()

    times, result = measured(ours)
    assert result.success
    least = by_hand(result.x)[0]
    with warnings.catch_warnings(action="ignore"):
        found = {
            name: seconds_to_reach(peer, lambda w: by_hand(w)[0] <= least + ACCURACY * abs(least))
            for name, peer in peers(family, x, y, ridge, by_hand).items()
        }
    best = min(found, key=found.get)
    return {
        "Model": family + ", ridge" * bool(ridge) + ", physical units" * physical,
        "Size": f"{rows:,} × {columns}",
        **times,
        "Steps": result.nit,
        "Memory over the data": result.memory_bytes / x.nbytes,
        "Best peer": best if np.isfinite(found[best]) else "None converged",
        "Peer, ms": 1e3 * found[best],
        "Ratio": times["Caspar, ms"] / (1e3 * found[best]),
    }


def generalised(target):
    for family, ridge in (("Logistic", 0.0), ("Logistic", 1.0), ("Poisson", 0.0)):
        for physical in (False, True):
            yield regression(target, family, physical, ridge)
    yield regression(target, "Softmax", False, 1.0)
    for physical in (False, True):
        yield regression(target, "Logistic", physical, 1.0, 200_000, 20)
