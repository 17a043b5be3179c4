"""Trajectory problems, beside CasADi with Ipopt and with compiled Fatrop. All solve to a tolerance of 1e-8.

    python -m benchmarks.trajectories [PART ...] [--target T] [--no-peers]

quadrotor     N = 100, on arrays and as a Python loop
first-answer  from script start to the loop form's answer, in fresh processes
loops         a cart-pole, a car and a rocket, written as Python loops
random        the quadrotor from 20 random starts (peers only with --slow-peers)
long          the quadrotor at N = 1000 (peers only with --slow-peers)

Times are medians, in seconds. Set-up is paid once for each solver. A speed is a peer's solve over Caspar's solve and,
in brackets, over its set-up and solve.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.peers import trajectory_models as models

REPEATS = 5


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


def show(label, figures):
    digits = {"cost": ".10g"}
    texts = (f"{k} {x:{digits.get(k, '.3g')}}" if isinstance(x, float) else f"{k} {x}" for k, x in figures.items())
    print(f"  {label}: {', '.join(texts)}", flush=True)
    return figures


@contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as os.environ["CASPAR_CACHE_DIR"]:
        yield
    del os.environ["CASPAR_CACHE_DIR"]


def run_caspar(label, build, target):
    """The figures, and a result. The first solver meets an empty cache, and the second a warm one."""
    began = perf_counter()
    problem = build()
    figures = {"build": perf_counter() - began}
    with empty_cache():
        for prefix in ("cold ", ""):
            solver = problem.compile(target=target)
            result = solver.solve(tol=1e-8)
            figures |= {f"{prefix}compile": result.seconds.compile, f"{prefix}set-up": result.seconds.setup}
        runs = [solver.solve(tol=1e-8).seconds for _ in range(REPEATS if result.seconds.solve < 2 else 1)]
    figures["solve"] = statistics.median(seconds.setup + seconds.solve for seconds in runs)
    return show(label, figures | {"iterations": result.nit, "cost": result.cost, "status": result.status}), result


def run_peer(label, peer, ours, repeats=REPEATS):
    runs = [peer.solve() for _ in range(repeats)]
    seconds = statistics.median(run["solve"] for run in runs)
    speeds = [f"{seconds / x['solve']:.3g} ({seconds / (x['set-up'] + x['solve']):.3g})" for x in ours]
    show(label, runs[0] | {"solve": seconds, "Caspar's speed": " and ".join(speeds)})


def run_ipopt(model, ours, repeats=REPEATS):
    """With the loop written out, which solves fastest; by the default barrier rule, and by the adaptive one."""
    from benchmarks.peers.casadi_solvers import Peer, trajectory

    for barrier in ("monotone", "adaptive"):
        run_peer(f"Ipopt, {barrier}", Peer.ipopt(*trajectory(model, "SX"), barrier), ours, repeats)


def run_quadrotor(n, target):
    from examples.quadrotor import OPTIMA, as_loop, on_arrays

    print(f"Quadrotor, N = {n}: the optimum is {OPTIMA[n]}")
    return [
        run_caspar("Caspar, on arrays", lambda: on_arrays(n)[0], target)[0],
        run_caspar("Caspar, as a loop", lambda: as_loop(n)[0], target)[0],
    ]


def quadrotor(args):
    ours = run_quadrotor(100, args.target)
    if args.peers:
        from benchmarks.peers.casadi_solvers import Peer, trajectory

        run_ipopt(models.quadrotor, ours)
        run_peer("Fatrop, compiled", Peer.fatrop(*trajectory(models.quadrotor, "MX"), "-O1"), ours)


def long(args):
    ours = run_quadrotor(1000, args.target)
    if args.slow_peers:
        run_ipopt(partial(models.quadrotor, n=1000), ours, repeats=1)


def loops(args):
    for model in (models.cart_pole, models.car, models.rocket):
        print(model.__doc__)
        ours, _ = run_caspar("Caspar", partial(problem_of, model), args.target)
        if args.peers:
            run_ipopt(model, [ours])


def random(args):
    from examples.quadrotor import OPTIMA, flat_guess, on_arrays

    def summarise(label, runs):
        success, iterations, seconds, costs = np.array(runs).T
        above = costs / OPTIMA[100] - 1
        figures = {"converged": int(success.sum()), "within 1e-5 of the optimum": int(np.sum(abs(above) < 1e-5))}
        figures |= {"most above it": above.max(), "iterations": f"{iterations.min():.0f} to {iterations.max():.0f}"}
        show(label, figures | {"solve": np.median(seconds)})

    print("Quadrotor, N = 100, from 20 random starts")
    solver = on_arrays(100)[0].compile(target=args.target)
    results = [solver.solve(flat_guess(100, seed), tol=1e-8) for seed in range(20)]
    summarise("Caspar", [(r.success, r.nit, r.seconds.solve, r.cost) for r in results])
    if args.slow_peers:
        from benchmarks.peers.casadi_solvers import Peer, trajectory

        peer = Peer.ipopt(*trajectory(models.quadrotor, "SX"))
        runs = [peer.solve(x0=np.random.default_rng(seed).standard_normal(1713)) for seed in range(20)]
        summarise("Ipopt", [(r["success"], r["iterations"], r["solve"], r["cost"]) for r in runs])


def answer_by_caspar(target):
    assert problem_of(models.quadrotor).solve(target=target, tol=1e-8).success


def answer_by_ipopt(symbols, barrier):
    from benchmarks.peers.casadi_solvers import Peer, trajectory

    assert Peer.ipopt(*trajectory(models.quadrotor, symbols), barrier).solve()["success"]


def in_fresh_process(function, *arguments):
    began = perf_counter()
    script = f"from benchmarks.trajectories import {function.__name__} as f; f(*{arguments!r})"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
    return perf_counter() - began


def first_answer(args):
    print("Quadrotor as a loop, N = 100: from script start to first answer")
    pairs = []
    for _ in range(3):
        with empty_cache():
            pairs.append([in_fresh_process(answer_by_caspar, args.target) for _ in range(2)])
    cold, warm = np.median(pairs, axis=0)
    show("Caspar", {"cold cache": cold, "warm cache": warm})
    for setting in [("SX", "monotone"), ("SX", "adaptive"), ("MX", "adaptive")] if args.peers else []:
        seconds = statistics.median(in_fresh_process(answer_by_ipopt, *setting) for _ in range(3))
        figures = {"seconds": seconds, "Caspar's share, cold": cold / seconds, "warm": warm / seconds}
        show(f"Ipopt, {', '.join(setting)}", figures)


PARTS = {"quadrotor": quadrotor, "first-answer": first_answer, "loops": loops, "random": random, "long": long}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--target", default="cpu")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--no-peers", dest="peers", action="store_false")
    peers.add_argument("--slow-peers", action="store_true", help="run Ipopt in every part, which takes minutes")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for part in args.parts or PARTS:
        PARTS[part](args)


if __name__ == "__main__":
    main()
