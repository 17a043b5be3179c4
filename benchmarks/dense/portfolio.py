"""A long-only portfolio with a budget and limits, beside PIQP and Clarabel. All have their default settings.

Each peer takes the form that suits it best: S itself, which it must first multiply out where the model gives only L; or
the exposures to the factors as further unknowns. Times are the least of some runs taken in turn, without compiling.
"""

from time import perf_counter

import numpy as np
import scipy.sparse as sp

import caspar as cp
from benchmarks.measuring import timed

FACTORS, REPEATS = 20, 7
FORMS = "x @ S @ x", "S a Parameter", "‖Lᵀx‖²", "L a Parameter", "Factors"
#: With more assets, the sparse solvers take seconds for a dense matrix.
SPARSE_ASSETS = 500


class Market:
    def __init__(self, n):
        rng = np.random.default_rng(0)
        self.n, self.limit, self.mu = n, 10 / n, rng.normal(1e-3, 6e-4, n)
        self.F, self.own = 0.2 * rng.normal(size=(n, FACTORS)) / FACTORS**0.5, rng.uniform(0.01, 0.09, n)
        self.S = self.F @ self.F.T + np.diag(self.own)
        self.L = np.linalg.cholesky(self.S)

    def cost(self, x):
        x = np.asarray(x)[: self.n]
        return x @ self.S @ x - self.mu @ x

    def problem(self, form):
        x = cp.Symbol("x", self.n, lower=0, upper=self.limit)
        S, L = (cp.Parameter("matrix", value=a) if "Parameter" in form else a for a in (self.S, self.L))
        if form == "Factors":
            risk = ((self.F.T @ x) ** 2).sum() + (self.own * x**2).sum()
        else:
            risk = ((L.T @ x) ** 2).sum() if "L" in form else x @ S @ x
        return cp.Problem(risk - self.mu @ x, [x.sum() == 1])

    def programme(self, form):
        """P, q, A and b; and the lower and upper bounds."""
        n, k = self.n, FACTORS * (form == "Factors")
        if k:
            P = sp.diags(2 * np.r_[self.own, np.ones(k)], format="csc")
            A = sp.bmat([[self.F.T, -sp.eye(k)], [np.ones((1, n)), None]], "csc")
        else:
            P, A = sp.csc_matrix(2 * self.S), sp.csc_matrix(np.ones((1, n)))
        bounds = np.r_[np.zeros(n), np.full(k, -np.inf)], np.r_[np.full(n, self.limit), np.full(k, np.inf)]
        return P, np.r_[-self.mu, np.zeros(k)], A, np.r_[np.zeros(k), 1], bounds


def by_piqp(market, form, dense):
    """A call that returns the seconds of set-up and of the solve, and the point."""
    import piqp

    P, q, A, b, bounds = market.programme(form)
    P, A = (a.toarray(order="F") if dense else a for a in (P, A))

    def run():
        solver = piqp.DenseSolver() if dense else piqp.SparseSolver()
        setup, _ = timed(lambda: solver.setup(P, q, A, b, None, None, None, *bounds))
        seconds, status = timed(solver.solve)
        assert status == piqp.PIQP_SOLVED
        return setup, seconds, solver.result.x.copy()

    return run


def by_clarabel(market, form):
    import clarabel

    P, q, A, b, (lower, upper) = market.programme(form)
    n, settings = market.n, clarabel.DefaultSettings()
    settings.verbose, limits = False, sp.eye(n, len(q))
    data = sp.triu(P, format="csc"), q, sp.vstack([A, -limits, limits], "csc"), np.r_[b, -lower[:n], upper[:n]]

    def run():
        cones = [clarabel.ZeroConeT(len(b)), clarabel.NonnegativeConeT(2 * n)]
        setup, solver = timed(lambda: clarabel.DefaultSolver(*data, cones, settings))
        seconds, solution = timed(solver.solve)
        return setup, seconds, solution.x

    return run


def by_caspar(problem, target):
    """A new solver, so that each run pays for set-up."""
    solver = problem.compile(target)
    began = perf_counter()
    result = solver.solve()
    whole = perf_counter() - began
    assert result.success
    return result.seconds.setup, whole - result.seconds.setup, result


def beside_peers(target, sizes=(500, 2000)):
    for market in map(Market, sizes):
        large, product = market.n > SPARSE_ASSETS, timed(lambda L=market.L: L @ L.T, 3)[0]
        for form in FORMS:
            problem, peers = market.problem(form), {}
            if form != "Factors" or not large:
                peers["PIQP dense"] = by_piqp(market, form, True)
            if form == "Factors" or not large:
                peers |= {"PIQP sparse": by_piqp(market, form, False), "Clarabel": by_clarabel(market, form)}
            compiling, _ = timed(lambda problem=problem: problem.compile(target))
            repeats = 2 if large else REPEATS
            rounds = [[by_caspar(problem, target), *(run() for run in peers.values())] for _ in range(repeats)]
            ours, *theirs = (min(runs, key=lambda run: run[0] + run[1]) for runs in zip(*rounds))
            name, (setup, seconds, x) = min(zip(peers, theirs), key=lambda peer: peer[1][0] + peer[1][1])
            setup += product * ("L" in form)
            yield {
                "Assets": market.n,
                "Risk": form,
                "Best peer": name,
                "Caspar, ms": 1e3 * (ours[0] + ours[1]),
                "Of that set-up": 1e3 * ours[0],
                "Peer, ms": 1e3 * (setup + seconds),
                "Over the peer's": (ours[0] + ours[1]) / (setup + seconds),
                "Cost above the peer's": f"{(market.cost(ours[2].x) - market.cost(x)) / abs(market.cost(x)):.0e}",
                "Memory, MB": ours[2].memory_bytes / 1e6,
                "Compile, s": compiling,
            }
