"""Many small problems at once, and one again and again.

    python -m benchmarks.batches smiles|optimistix|quadrotors|feet|latency [--target T --count N --repeats R]

smiles      bounded fits, beside a loop over SciPy's least_squares with a hand-written Jacobian
optimistix  unbounded fits, beside Optimistix under jit and vmap; both read and write arrays of JAX on the device
quadrotors  flights to different goals, from straight lines
feet        foot forces in all stances, from zero force
latency     warm-started foot forces in a control loop, Python's call included, beside CasADi with Ipopt

Times are those of the whole call, and the least of the repeats. Compiling starts from an empty cache. Optimistix gets
more and more steps, until it is as accurate as Caspar.
"""

import argparse
import itertools
import os
import tempfile
from operator import itemgetter
from time import perf_counter

import numpy as np

import caspar as cp
from examples import foot_forces, quadrotor, smile_fitting

#: A fit is accurate if its cost is within this of the best known, relatively.
NEAR = 1e-6


def timed(call, repeats=1):
    """The least time of a call, and what it returns."""
    times = []
    for _ in range(repeats):
        began = perf_counter()
        answer = call()
        times.append(perf_counter() - began)
    return min(times), answer


def report(name, count, seconds, remark=""):
    print(f"{name:44}{count:>10,} in {seconds:8.4f} s{count / seconds:14,.0f} a second   {remark}", flush=True)


def run_batch(args, problem, **inputs):
    """The time of a batch and its result, with the solution read."""

    def solve():
        result = solver.solve_batch(**inputs)
        return result.x, result

    compiling, solver = timed(lambda: problem.compile(target=args.target, options={"threads": args.threads}))
    first, _ = timed(solve)
    seconds, (_, result) = timed(solve, args.repeats)
    nit = np.array(result.nit.tolist())
    print(f"{result.message}\nIterations: mean {nit.mean():.1f}, most {nit.max()}. Peak {result.memory_bytes:,} bytes")
    report(f"Caspar on {result.target}", len(result), seconds, f"compile {compiling:.2f} s, first call {first:.2f} s")
    return seconds, result


def smiles(args):
    _, quotes = smile_fitting.market(args.count)
    seconds, result = run_batch(args, smile_fitting.model()[0], params={"quotes": quotes})
    sample = quotes[: args.sample]
    for name, settings in {"defaults": {}, "gtol=1e-10": {"gtol": 1e-10}, "dogbox": {"method": "dogbox"}}.items():
        theirs, costs = timed(lambda s=settings: [smile_fitting.fit_by_scipy(row, **s).cost for row in sample])
        ours = result.cost[: len(sample)]
        accurate = [np.mean(own <= np.minimum(ours, costs) * (1 + NEAR)) for own in (np.array(costs), ours)]
        ratio = theirs / len(sample) / (seconds / args.count)
        remark = f"{accurate[0]:.1%} accurate (Caspar {accurate[1]:.1%}); Caspar is {ratio:.0f} times as fast"
        report(f"SciPy, {name}", len(sample), theirs, remark)


def optimistix(args):
    from benchmarks.peers import optimistix_smiles as peer

    def costs(shapes):
        return np.sum((smile_fitting.smile(np.asarray(shapes).T[..., None]) - quotes) ** 2, axis=1) / 2

    _, quotes = smile_fitting.market(args.count)
    placed = peer.placed(quotes, args.target == "cuda")
    seconds, result = run_batch(args, smile_fitting.model(bounded=False)[0], params={"quotes": placed})
    ours, equal = costs(result.x), []
    for linear_solver, tolerance in itertools.product(args.linear_solvers, args.tolerances):
        for steps in args.steps:
            compiling, fit = timed(lambda s=(linear_solver, tolerance, steps): peer.fitter(placed, *s))
            theirs, shapes = timed(fit, args.repeats)
            found = costs(shapes)
            missed = [np.mean(~(own <= np.fmin(ours, found) * (1 + NEAR))) for own in (found, ours)]
            remark = f"compile {compiling:.2f} s; {missed[0]:.3%} inaccurate (Caspar {missed[1]:.3%})"
            report(f"Optimistix, {linear_solver}, tol {tolerance:g}, {steps} steps", args.count, theirs, remark)
            if missed[0] <= missed[1] + 1e-3:
                equal.append(theirs)
                break
    if equal:
        print(f"Caspar is {min(equal) / seconds:.1f} times as fast as the best setting that is as accurate, to 0.1%")
    else:
        print("No setting is as accurate as Caspar, to 0.1%")


def quadrotors(args):
    goals = quadrotor.GOAL + np.random.default_rng(0).uniform(-1, 1, (args.count, 3))
    problem, x, _ = quadrotor.on_arrays(args.steps, cp.Parameter("goal", 3))
    lines = np.array([quadrotor.guess(args.steps, goal=goal)[0] for goal in goals])
    _, result = run_batch(args, problem, x0={x: lines}, params={"goal": goals})
    flown = quadrotor.fly(result["u"][0])[:, :3]
    print(f"{result.success.mean():.2%} converged, and these break no constraint by more than", end=" ")
    print(f"{result.violation[result.success].max(initial=0):.1e}")
    print(f"Flown by SciPy, the first is within {np.abs(flown - result[x][0, :, :3]).max():.1e} m of its plan")


def feet(args):
    (problem, forces), params = foot_forces.model(), foot_forces.demands(args.count)
    _, result = run_batch(args, problem, params=params)
    found, solved = result[forces], result.success
    gap = (foot_forces.gaps(found, **params) / np.maximum(result.cost, 1))[solved].max()
    violation = foot_forces.violations(found, params["contact"])[solved].max()
    print(f"{solved.mean():.3%} converged: within {gap:.1e} of the least cost and {violation:.1e} N of the limits")


def latency(args):
    from benchmarks.peers.casadi_feet import controller

    def control(solve):
        """The median time of a call, and the costs, while the body sways once a second at 500 Hz."""
        last, times, answers = solve(wrenches[0], None), [], []
        for wrench in wrenches:
            began = perf_counter()
            last = solve(wrench, last)
            times.append(perf_counter() - began)
            answers.append(last)
        return np.median(times), answers

    phases = 2 * np.pi * np.arange(args.count)[:, None] / 500 + np.arange(6)
    wrenches = [0, 0, 200, 0, 0, 0] + np.sin(phases) * [60, 60, 40, 10, 10, 10]
    problem, forces = foot_forces.model()
    compiling, solver = timed(lambda: problem.compile(target=args.target))
    print(f"Caspar compiles in {compiling:.2f} s")
    for contact in np.array([[1.0, 1, 1, 1], [0, 1, 1, 1], [1, 0, 0, 1]]):

        def solve(wrench, last, contact=contact):
            result = solver.solve(params={"wrench": wrench, "contact": contact}, warm_start=last)
            result[forces]
            return result

        ours, results = min((control(solve) for _ in range(args.repeats)), key=itemgetter(0))
        costs, nit, solved = np.transpose([(result.cost, result.nit, result.success) for result in results])
        print(f"{contact.sum():.0f} feet down: Caspar {1e6 * ours:.0f} µs, {nit.mean():.1f} iterations,", end=" ")
        print(f"{solved.mean():.1%} converged")
        for warm, name in enumerate(["the last point", "the last point and multipliers"]):
            theirs, answers = min((control(controller(contact, warm)) for _ in range(args.repeats)), key=itemgetter(0))
            excess = np.array([float(answer["f"]) for answer in answers]) / costs - 1
            print(f"    Ipopt from {name}: {1e6 * theirs:.0f} µs, {theirs / ours:.1f} times as long;", end=" ")
            print(f"its costs differ by {excess.min():.0e} to {excess.max():.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands, own = parser.add_subparsers(required=True), {}
    for run, count in {smiles: 100_000, optimistix: 1_000_000, quadrotors: 4096, feet: 200_000, latency: 500}.items():
        own[run] = command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        command.add_argument("--target", default="cpu", choices=("cpu", "cuda"))
        command.add_argument("--count", type=int, default=count)
        command.add_argument("--repeats", type=int, default=3)
        command.add_argument("--threads", type=int)
    own[smiles].add_argument("--sample", type=int, default=200, help="how many of them SciPy fits")
    own[optimistix].add_argument("--linear-solvers", nargs="+", default=["Cholesky", "QR"])
    own[optimistix].add_argument("--tolerances", nargs="+", type=float, default=[1e-8])
    own[optimistix].add_argument("--steps", nargs="+", type=int, default=[16, 24, 32, 40, 48, 64, 96, 256])
    own[quadrotors].add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["CASPAR_CACHE_DIR"]:
        args.run(args)


if __name__ == "__main__":
    main()
