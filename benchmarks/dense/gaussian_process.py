"""Models that factorise a large matrix, beside SciPy's L-BFGS-B with a gradient by hand, and with PyTorch's.

Caspar has its default settings, and is timed to its verdict. A peer is timed until it first comes within ACCURACY of
the least cost, which it could not know; and SciPy also to its own verdict, at a tolerance that gives that accuracy.
"""

import numpy as np
import scipy.optimize
from scipy.linalg import lapack, lu_factor, lu_solve

import caspar as cp
from benchmarks.measuring import at_its_best, timed

#: Relative to the decrease from the start.
ACCURACY = 1e-12


class Reached(Exception):
    pass


def until(value_and_gradient, start, least):
    """The seconds and the evaluations that L-BFGS-B takes to reach a cost. Infinite seconds if it stops short."""
    costs = []

    def counted(x):
        cost, gradient = value_and_gradient(x)
        costs.append(cost)
        if cost - least <= ACCURACY * (costs[0] - least):
            raise Reached
        return cost, gradient

    def run():
        costs.clear()
        try:
            scipy.optimize.minimize(counted, start, jac=True, method="L-BFGS-B", options={"ftol": 0, "gtol": 0})
        except Reached:
            return True
        return False

    seconds, reached = at_its_best(run)
    return seconds if reached else np.inf, len(costs)


def to_its_verdict(value_and_gradient, start):
    options = {"ftol": ACCURACY / 10, "gtol": 1e-7}
    seconds, result = at_its_best(
        lambda: scipy.optimize.minimize(value_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    )
    return seconds, result.nfev


def by_torch(cost):
    import torch

    def value_and_gradient(x):
        x = torch.tensor(x, requires_grad=True)
        (value := cost(torch, x)).backward()
        return value.item(), x.grad.numpy()

    return value_and_gradient


def cholesky_and_inverse(a):
    """log det a, the factor and the inverse's lower triangle. It destroys a."""
    factor, failed = lapack.dpotrf(a.T, lower=True, overwrite_a=True)
    return np.inf if failed else 2 * np.log(np.diag(factor)).sum(), factor, lapack.dpotri(factor, lower=True)[0]


class GaussianProcess:
    """The unknowns are the logarithms of a length for each dimension, of the signal's variance and of the noise's."""

    def __init__(self, points, dimensions):
        rng = np.random.default_rng(0)
        self.x = rng.uniform(-2, 2, (points, dimensions))
        rates = np.geomspace(2, 0.4, dimensions)
        self.y = np.sin(self.x * rates).sum(1) + np.cos(self.x @ rates / 2) + 0.2 * rng.normal(size=points)
        self.start = np.r_[np.zeros(dimensions), 0.0, -1.0]

    def problem(self, form):
        x, y, theta = self.x, self.y, cp.Symbol("theta", value=self.start)
        scaled = x * cp.exp(-theta[:-2])
        squares = ((scaled[:, None] - scaled) ** 2).sum(-1)
        k = cp.exp(theta[-2] - squares / 2) + cp.exp(theta[-1]) * np.eye(len(y))
        if form == "cholesky":
            factor = cp.cholesky(k)
            return cp.Problem(cp.log(cp.diag(factor)).sum() + (cp.linsolve(factor, y) ** 2).sum() / 2)
        if form == "inv":
            return cp.Problem((cp.log(cp.det(k)) + y @ cp.inv(k) @ y) / 2)
        return cp.Problem((cp.logdet(k) + y @ cp.linsolve(k, y)) / 2)

    def by_hand(self, theta):
        y, scaled, noise = self.y, self.x * np.exp(-theta[:-2]), np.exp(theta[-1])
        half = (theta[-2] - (scaled**2).sum(1))[:, None] / 2
        signal = np.c_[scaled, half, np.ones(len(y))] @ np.c_[scaled, np.ones(len(y)), half].T
        k = np.exp(signal, out=signal).copy()
        k.flat[:: len(y) + 1] += noise
        logdet, factor, lower = cholesky_and_inverse(k)
        alpha = lapack.dpotrs(factor, y, lower=True)[0]
        # Twice the slope by K is its inverse less ααᵀ. Times the signal, it is needed only on a few vectors.
        vectors, diagonal = np.c_[np.ones(len(y)), scaled], np.diag(lower).copy()
        lower *= signal.T
        moments = lower @ vectors + lower.T @ vectors - np.diag(lower)[:, None] * vectors
        moments -= alpha[:, None] * (signal @ (alpha[:, None] * vectors))
        lengths = moments[:, 0] @ scaled**2 - (scaled * moments[:, 1:]).sum(0)
        gradient = np.r_[lengths, moments[:, 0].sum() / 2, noise * (diagonal.sum() - alpha @ alpha) / 2]
        return (logdet + y @ alpha) / 2, gradient

    def in_torch(self, torch, theta):
        y, scaled = torch.tensor(self.y), torch.tensor(self.x) * torch.exp(-theta[:-2])
        half = (scaled**2).sum(1) / 2
        k = torch.exp(theta[-2] + scaled @ scaled.T - half - half[:, None])
        factor = torch.linalg.cholesky(k + torch.exp(theta[-1]) * torch.eye(len(y)))
        z = torch.linalg.solve_triangular(factor, y[:, None], upper=False)
        return factor.diagonal().log().sum() + (z**2).sum() / 2


class Precision:
    """The precision matrix of a Gaussian, by maximum likelihood with a ridge. The unknowns are one triangle."""

    def __init__(self, n):
        rng = np.random.default_rng(0)
        samples = rng.normal(size=(4 * n, n)).cumsum(1) / np.sqrt(np.arange(1, n + 1)) + rng.normal(size=(4 * n, n))
        self.s, self.triangle = np.cov(samples.T), np.tril_indices(n)
        self.places = np.zeros((n, n), int)
        self.places[self.triangle] = self.places.T[self.triangle] = np.arange(len(self.triangle[0]))
        self.start = np.diag(1 / np.diag(self.s))[self.triangle]

    def problem(self, form):
        p = cp.Symbol("entries", value=self.start)[self.places]
        return cp.Problem((self.s * p).sum() - cp.logdet(p) + 0.05 * (p**2).sum())

    def by_hand(self, entries):
        p = entries[self.places]
        logdet, _, lower = cholesky_and_inverse(p.copy())
        slopes = (self.s + 0.1 * p - lower) * (2 - np.eye(len(p)))
        cost = (self.s * p).sum() - logdet + 0.05 * (p**2).sum()
        return (cost, slopes[self.triangle]) if np.isfinite(cost) else (1e4, 0 * entries)


def by_caspar(model, form, target):
    """A row, and the least cost."""
    compiling, solver = timed(lambda: model.problem(form).compile(target=target))
    seconds, result = timed(solver.solve)
    seconds = min(seconds, timed(solver.solve, 3)[0]) if seconds < 2 else seconds
    assert result.success
    gradients, products = map(int, result._raw.evaluations[1:])
    row = {
        "Solver": f"Caspar, by `{form}`",
        "Solve, s": seconds,
        "Gradients": gradients,
        "Hessian products": products,
        "Memory, MB": result.memory_bytes / 1e6,
        "Compile, s": compiling,
    }
    return row, model.by_hand(result.x)[0]


def by_peers(model, least):
    runs = {
        "SciPy, to its verdict": to_its_verdict(model.by_hand, model.start),
        "SciPy, stopped": until(model.by_hand, model.start, least),
    }
    if hasattr(model, "in_torch"):
        by_torch(model.in_torch)(model.start)
        runs["PyTorch, stopped"] = until(by_torch(model.in_torch), model.start, least)
    for solver, (seconds, gradients) in runs.items():
        yield {"Solver": solver, "Solve, s": seconds, "Gradients": gradients}


def fits(target):
    cases = {
        "300 points, 3 unknowns": (GaussianProcess(300, 1), ["linsolve", "cholesky", "inv"]),
        "300 points, 10 unknowns": (GaussianProcess(300, 8), ["linsolve", "cholesky"]),
        "2,000 points, 3 unknowns": (GaussianProcess(2000, 1), ["linsolve"]),
        "A precision matrix of 200 × 200": (Precision(200), ["logdet"]),
    }
    for name, (model, forms) in cases.items():
        rows, costs = zip(*(by_caspar(model, form, target) for form in forms))
        yield from ({"Model": name} | row for row in (*rows, *by_peers(model, max(costs))))


def solves_in_residuals(target):
    """A(θ)·u = f for a dense A that is not symmetric, with u measured. SciPy has the Jacobian by hand."""
    for n, unknowns in [(300, 5), (1500, 5), (300, 300)]:
        rng = np.random.default_rng(0)
        base, f = np.eye(n) + rng.normal(size=(n, n)) / (3 * np.sqrt(n)), 2 + rng.random(n)
        group, truth = np.arange(n) % unknowns, rng.uniform(0.5, 2, unknowns)
        measured = np.linalg.solve(base + np.diag(truth[group]), f) + 1e-3 * rng.normal(size=n)
        theta, last = cp.Symbol("theta", value=np.ones(unknowns)), {}

        def residuals(theta, base=base, f=f, group=group, measured=measured, last=last):
            last["factors"] = lu_factor(base + np.diag(theta[group]), overwrite_a=True, check_finite=False)
            last["u"] = lu_solve(last["factors"], f, check_finite=False)
            return last["u"] - measured

        def jacobian(theta, group=group, last=last):
            moved = (group[:, None] == np.arange(len(theta))) * last["u"][:, None]
            return -lu_solve(last["factors"], moved, check_finite=False)

        problem = cp.Problem(cp.least_squares(cp.linsolve(base + cp.diag(theta[group]), f) - measured))
        compiling, solver = timed(lambda problem=problem: problem.compile(target=target))
        seconds, result = timed(solver.solve, 3)
        theirs, peer = at_its_best(lambda: scipy.optimize.least_squares(residuals, theta.value, jacobian), 3)  # noqa: B023
        assert result.success and np.allclose(result.x, peer.x, atol=1e-5)
        yield {"Matrix": n, "Unknowns": unknowns, "Compile, s": compiling, "Solve, s": seconds, "SciPy, s": theirs}
