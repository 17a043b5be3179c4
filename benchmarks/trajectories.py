"""Trajectory problems, beside CasADi with Ipopt and with compiled Fatrop. All solve to a tolerance of 1e-8.

Times are medians. Set-up is paid once for each solver.
"""

import statistics
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.measuring import empty_cache, with_bytecode
from benchmarks.peers import trajectory_models as models

REPEATS, BARRIERS = 5, ("monotone", "adaptive")


class Library:
    """Caspar, as `trajectory_models` uses it."""

    def __init__(self):
        import caspar as cp  # here, so that a process which times CasADi does not load it

        self.cp, self.constraints = cp, []
        self.sin, self.cos, self.exp, self.stack = cp.sin, cp.cos, cp.exp, cp.stack

    def unknowns(self, start, lower, upper):
        return self.cp.Symbol("z", value=start, lower=lower, upper=upper)

    def function(self, f, *sizes):
        return f

    def squares(self, x):
        return self.cp.Sum(x**2)

    def equal(self, a, b):
        self.constraints.append(a == b)

    def at_least(self, a, b):
        self.constraints.append(a >= b)


def problem_of(model):
    m = Library()
    return m.cp.Problem(model(m), m.constraints)


def run_caspar(problem, target):
    """The figures, and a result. The first solver meets an empty cache."""
    with empty_cache():
        compiling = problem.solve(target=target, max_iter=0).seconds.compile
        result = (solver := problem.compile(target=target)).solve(tol=1e-8)
        runs = [solver.solve(tol=1e-8).seconds for _ in range(REPEATS)] if result.seconds.solve < 2 else None
    assert result.success
    solve = statistics.median(seconds.setup + seconds.solve for seconds in runs) if runs else result.seconds.solve
    return {"Solve, ms": 1e3 * solve, "Set-up, ms": 1e3 * result.seconds.setup, "Compile, s": compiling}, result


def run_peer(peer, cost, repeats=REPEATS):
    """Its time in ms, with a remark unless it finds the same cost."""
    runs = [peer.solve() for _ in range(repeats)]
    time, same = 1e3 * statistics.median(run["solve"] for run in runs), abs(runs[0]["cost"] / cost - 1) < 1e-5
    return time if same and runs[0]["success"] else f"{time:,.0f}, to another cost"


def beside_casadi(target):
    """Ipopt has the loop written out, which solves fastest, and both of its barrier rules."""
    from benchmarks.peers.casadi_solvers import Peer, trajectory

    cases = {"Quadrotor, N = 100": models.quadrotor, "Cart-pole": models.cart_pole}
    for name, model in (cases | {"Car among obstacles": models.car, "Goddard's rocket": models.rocket}).items():
        row, result = run_caspar(problem_of(model), target)
        for barrier in BARRIERS:
            row[f"Ipopt {barrier}, ms"] = run_peer(Peer.ipopt(*trajectory(model, "SX"), barrier), result.cost)
        if model is models.quadrotor:
            row["Fatrop, ms"] = run_peer(Peer.fatrop(*trajectory(model, "MX"), "-O1"), result.cost)
        yield {"Problem": name} | row


def random_starts(target):
    from examples.quadrotor import OPTIMA, flat_guess, on_arrays

    solver = on_arrays(100)[0].compile(target=target)
    results = [solver.solve(flat_guess(100, seed), tol=1e-8) for seed in range(20)]
    yield {
        "Random starts of the quadrotor": len(results),
        "Converged to its optimum": sum(r.success and abs(r.cost / OPTIMA[100] - 1) < 1e-5 for r in results),
        "Least iterations": min(r.nit for r in results),
        "Most iterations": max(r.nit for r in results),
    }


def answer_by_caspar(target):
    assert problem_of(models.quadrotor).solve(target=target, tol=1e-8).success


def answer_by_ipopt(symbols, barrier):
    from benchmarks.peers.casadi_solvers import Peer, trajectory

    assert Peer.ipopt(*trajectory(models.quadrotor, symbols), barrier).solve()["success"]


def in_fresh_process(function, *arguments):
    began = perf_counter()
    script = f"from benchmarks.trajectories import {function.__name__} as f; f(*{arguments!r})"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], env=with_bytecode(), check=True)
    return perf_counter() - began


def first_answer(target):
    """From the start of a script that writes the quadrotor as a loop, to its exit."""
    pairs = []
    for _ in range(3):
        with empty_cache():
            pairs.append([in_fresh_process(answer_by_caspar, target) for _ in range(2)])
    row = dict(zip(("Caspar, cold cache, s", "Warm cache, s"), np.median(pairs, axis=0)))
    for setting in [("SX", "monotone"), ("SX", "adaptive"), ("MX", "adaptive")]:
        seconds = statistics.median(in_fresh_process(answer_by_ipopt, *setting) for _ in range(3))
        row[f"CasADi {', '.join(setting)}, s"] = seconds
    yield row
