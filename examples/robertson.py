"""Fit the rate constants of Robertson's stiff kinetics, from starts that are wrong by orders of magnitude.

    python examples/robertson.py [--starts N] [--plot PNG]

Three reactions, A -> B, B + B -> B + C and B + C -> A + C, have rates that span nine decades. The concentrations are
measured from ten microseconds to a day, with 3% noise. Nothing is scaled: the unknowns are the constants themselves.
"""

import argparse

import numpy as np
from scipy.integrate import solve_ivp

import caspar as cp

TRUE, START = np.array([0.04, 3e7, 1e4]), [1.0, 0.0, 0.0]
TIMES = np.append(0, np.logspace(-5, 5, 31))


def rates(y, t, k):
    first, second, third = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [third - first, first - second - third, second]


def measurements():
    """From SciPy's integrator, and their standard deviations."""
    exact = solve_ivp(lambda t, y: rates(y, t, TRUE), TIMES[[0, -1]], START, "LSODA", TIMES, rtol=1e-10, atol=1e-16).y.T
    noise = 0.03 * (exact + 0.1 * exact.max(axis=0))
    return exact + noise * np.random.default_rng(0).normal(size=exact.shape), noise


def starts(count):
    """Each constant is off by a factor of up to 100."""
    return TRUE * 10 ** np.random.default_rng(1).uniform(-2, 2, (count, 3))


def model(measured, noise, **tolerances):
    k = cp.Symbol("k", 3, lower=0)
    concentrations = cp.odeint(rates, START, TIMES, k, stiff=True, **tolerances)
    return cp.Problem(cp.least_squares((concentrations - measured) / noise)), k


def draw(path, measured, results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    times, k = np.append(0, np.logspace(-5, 5, 300)), cp.Parameter("k", value=results[0].x)
    fitted = cp.evaluate(cp.odeint(rates, START, times, k, stiff=True))
    for i, (name, scale) in enumerate({"A": 1, "B × 10,000": 1e4, "C": 1}.items()):
        left.semilogx(times[1:], scale * fitted[1:, i], color=f"C{i}", label=name)
        left.semilogx(TIMES[1:], scale * measured[1:, i], ".", color=f"C{i}")
    left.set(title="Measurements and the fit", xlabel="time (s)", ylabel="concentration")
    left.legend()
    for result in results:
        right.semilogy(result.history.cost, color="0.3", linewidth=1)
    right.set(title=f"{len(results)} starts", xlabel="iteration", ylabel="cost")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--starts", type=int, default=10)
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    measured, noise = measurements()
    problem, k = model(measured, noise)
    solver = problem.compile(target="cpu")
    results = [solver.solve({k: start}) for start in starts(args.starts)]
    best = min(results, key=lambda result: result.cost)
    reached = sum(result.success and np.allclose(result[k], best[k], rtol=1e-6) for result in results)
    milliseconds = 1e3 * np.median([result.seconds.solve for result in results])
    print(f"{reached} of {len(results)} starts converge to one fit, typically in {milliseconds:.0f} ms.")
    print(f"The true constants are {TRUE[0]:g}, {TRUE[1]:g} and {TRUE[2]:g}.\n\n{best.summary(absolute_sigma=True)}")
    assert reached == len(results)
    assert np.allclose(best[k], TRUE, rtol=0.1)
    if args.plot:
        draw(args.plot, measured, results)


if __name__ == "__main__":
    main()
