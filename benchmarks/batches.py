"""Many small problems at once, and one again and again. Times are those of the whole call, and the least of a few."""

from operator import itemgetter
from time import perf_counter

import numpy as np

import caspar as cp
from benchmarks.measuring import timed
from examples import foot_forces, quadrotor, smile_fitting

#: A fit is accurate if its cost is within this of the best known, relatively.
NEAR, REPEATS = 1e-6, 3


def run_batch(name, problem, target, **inputs):
    """The figures of a batch whose solution is read, and its result."""

    def solve():
        result = solver.solve_batch(**inputs)
        return result.x, result

    compiling, solver = timed(lambda: problem.compile(target=target))
    first, _ = timed(solve)
    seconds, (_, result) = timed(solve, REPEATS)
    row = {"Problems": f"{len(result):,} {name}", "Caspar, a second": len(result) / seconds}
    converged = f"{np.mean(result.success.tolist()):.2%}"
    return row | {"Converged": converged, "Compile and first call, s": compiling + first}, result


def on_cpu(target, sample=200):
    """Bounded fits, beside a loop over SciPy's least_squares with a hand-written Jacobian."""
    _, quotes = smile_fitting.market(100_000)
    row, result = run_batch("bounded smile fits", smile_fitting.model()[0], target, params={"quotes": quotes})
    seconds, costs = min(
        timed(lambda s=settings: [smile_fitting.fit_by_scipy(row, **s).cost for row in quotes[:sample]])
        for settings in ({}, {"gtol": 1e-10}, {"method": "dogbox"})
    )
    as_low = np.mean(result.cost[:sample] <= np.array(costs) * (1 + NEAR))
    row["SciPy at its quickest, a second"] = theirs = sample / seconds
    yield row | {"Times SciPy's rate": row["Caspar, a second"] / theirs, "Our cost is as low in": f"{as_low:.0%}"}


def on_gpu(target):
    yield from (batch(target) for batch in (smiles, feet))


def smiles(target, count=1_000_000):
    """Both read and write arrays of JAX. Optimistix gets more and more steps, until it is as accurate to 0.1%."""
    from benchmarks.peers import optimistix_smiles as peer

    def costs(shapes):
        return np.sum((smile_fitting.smile(np.asarray(shapes).T[..., None]) - quotes) ** 2, axis=1) / 2

    _, quotes = smile_fitting.market(count)
    placed, problem = peer.placed(quotes, target == "cuda"), smile_fitting.model(bounded=False)[0]
    row, result = run_batch("unbounded smile fits", problem, target, params={"quotes": placed})
    ours, equal = costs(result.x), [np.inf]
    for linear_solver in peer.LINEAR_SOLVERS:
        for steps in (16, 24, 32, 40, 48, 64, 96, 256):
            seconds, shapes = timed(peer.fitter(placed, linear_solver, 1e-8, steps), 2)
            found = costs(shapes)
            missed = [np.mean(~(own <= np.fmin(ours, found) * (1 + NEAR))) for own in (found, ours)]
            if missed[0] <= missed[1] + 1e-3 or seconds > min(equal):
                equal.append(seconds)
                break
    return row | {"Optimistix, a second": count / min(equal)}


def quadrotors(target, count=4096):
    goals = quadrotor.GOAL + np.random.default_rng(0).uniform(-1, 1, (count, 3))
    problem, x, _ = quadrotor.on_arrays(100, cp.Parameter("goal", 3))
    lines = np.array([quadrotor.guess(100, goal=goal)[0] for goal in goals])
    return run_batch("quadrotor flights, N = 100", problem, target, x0={x: lines}, params={"goal": goals})[0]


def feet(target):
    (problem, forces), params = foot_forces.model(), foot_forces.demands(200_000)
    row, result = run_batch("foot forces, 3 in 4 with feet lifted", problem, target, params=params)
    assert foot_forces.violations(result[forces], params["contact"])[result.success].max() < 1e-5
    return row


def latency(target):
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

    phases = 2 * np.pi * np.arange(500)[:, None] / 500 + np.arange(6)
    wrenches = [0, 0, 200, 0, 0, 0] + np.sin(phases) * [60, 60, 40, 10, 10, 10]
    problem, forces = foot_forces.model()
    solver = problem.compile(target=target)
    for contact in np.array([[1.0, 1, 1, 1], [0, 1, 1, 1], [1, 0, 0, 1]]):

        def solve(wrench, last, contact=contact):
            result = solver.solve(params={"wrench": wrench, "contact": contact}, warm_start=last)
            result[forces]
            return result

        ours, results = min((control(solve) for _ in range(REPEATS)), key=itemgetter(0))
        assert all(result.success for result in results)
        row = {"Feet down": int(contact.sum()), "Caspar, µs": 1e6 * ours}
        for warm, name in enumerate(["the last point", "its multipliers too"]):
            theirs, answers = min((control(controller(contact, warm)) for _ in range(REPEATS)), key=itemgetter(0))
            assert np.allclose([float(x["f"]) for x in answers], [x.cost for x in results], rtol=1e-3)
            row[f"Ipopt from {name}, µs"] = 1e6 * theirs
        yield row
