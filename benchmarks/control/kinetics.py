"""The fit of Robertson's stiff kinetics, beside SciPy's integrators within its `least_squares`."""

import warnings

import numpy as np
from scipy import integrate, optimize

from benchmarks.measuring import timed
from examples.robertson import START, TIMES, TRUE, measurements, model, rates, starts

RTOL, ATOL = 1e-8, np.array([1e-10, 1e-14, 1e-10])
REACTIONS = np.array([[-1.0, 0, 1], [1, -1, -1], [0, 1, 0]])


def jacobian(y, t, k):
    return REACTIONS @ [[k[0], 0, 0], [0, 2 * k[1] * y[1], 0], [0, k[2] * y[2], k[2] * y[1]]]


def by_solve_ivp(f, slopes, y0, k, atol):
    options = {"rtol": RTOL, "atol": atol, "jac": lambda t, y: slopes(y, t, k)}
    found = integrate.solve_ivp(lambda t, y: f(y, t, k), TIMES[[0, -1]], y0, "LSODA", TIMES, **options)
    return found.y.T if found.success else np.full((len(TIMES), len(y0)), np.nan)


def by_odeint(f, slopes, y0, k, atol):
    return integrate.odeint(f, y0, TIMES, (k,), slopes, rtol=RTOL, atol=atol, mxstep=10_000)


def with_differences(integrator, measured, noise, start):
    """As it is usually written: in physical units, with differences that are wide enough for the tolerance."""

    def residuals(k):
        return ((integrator(rates, jacobian, START, k, ATOL) - measured) / noise).ravel()

    return optimize.least_squares(residuals, start, bounds=(0, np.inf), x_scale="jac", diff_step=1e-4, ftol=1e-12).x


def in_logarithms(integrator, measured, noise):
    """The residuals and their slopes, from equations written by hand."""

    def augmented(z, t, k):
        y, slopes = z[:3], z[3:].reshape(3, 3)
        flows = REACTIONS * (k * [y[0], y[1] ** 2, y[1] * y[2]])
        return np.append(flows.sum(1), slopes @ jacobian(y, t, k).T + flows.T)

    def blocks(z, t, k):
        return np.kron(np.eye(4), jacobian(z, t, k))

    def slopes(logarithms):
        z = integrator(augmented, blocks, np.append(START, np.zeros(9)), np.exp(logarithms), np.tile(ATOL, 4))
        return (z[:, 3:].reshape(-1, 3, 3).mT / noise[..., None]).reshape(-1, 3)

    def residuals(logarithms):
        return ((integrator(rates, jacobian, START, np.exp(logarithms), ATOL) - measured) / noise).ravel()

    return residuals, slopes


def with_sensitivities(integrator, measured, noise, start):
    residuals, slopes = in_logarithms(integrator, measured, noise)
    return np.exp(optimize.least_squares(residuals, np.log(start), slopes, ftol=1e-12).x)


def optimum(measured, noise):
    """By plain Gauss-Newton steps, which the integrator's noise cannot stop early."""
    (residuals, slopes), logarithms = in_logarithms(by_odeint, measured, noise), np.log(TRUE)
    for _ in range(8):
        logarithms -= np.linalg.lstsq(slopes(logarithms), residuals(logarithms))[0]
    return np.exp(logarithms)


def beside_scipy(target, count=10):
    measured, noise = measurements()
    best = optimum(measured, noise)
    problem, k = model(measured, noise, rtol=RTOL)
    compiling, solver = timed(lambda: problem.compile(target=target, options={"threads": 1}))

    def row(name, fit, repeats=1):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            seconds, fits = zip(*(timed(lambda start=start: fit(start), repeats) for start in starts(count)))
        errors = abs(np.array(fits) / best - 1).max(axis=1)
        return {
            "Fit": name,
            f"Starts of {count} that reach the optimum": int((errors < 1e-4).sum()),
            "Median error in the constants": f"{np.median(errors):.0e}",
            "Median, ms": 1e3 * np.median(seconds),
            "Slowest, ms": 1e3 * max(seconds),
        }

    yield row("Caspar", lambda start: solver.solve({k: start})[k], 3) | {"Compiling, s": compiling}
    for name, integrator, fit in [
        ("`solve_ivp`, differences", by_solve_ivp, with_differences),
        ("`solve_ivp`, logarithms and sensitivity equations", by_solve_ivp, with_sensitivities),
        ("`odeint`, differences", by_odeint, with_differences),
        ("`odeint`, logarithms and sensitivity equations", by_odeint, with_sensitivities),
    ]:
        yield row(name, lambda start, fit=fit, integrator=integrator: fit(integrator, measured, noise, start))
