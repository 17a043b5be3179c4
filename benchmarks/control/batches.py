"""Many trajectories at once. On a CPU the batches are small."""

import importlib

import numpy as np

from benchmarks.batches import quadrotors
from benchmarks.measuring import timed
from examples import arm


def flights(target):
    yield quadrotors(target, 4096 if target == "cuda" else 16)


def arms(target, steps=64):
    """One real-time iteration for each, from its own shifted plan and a measurement that is a little off."""
    count, rng = 128 if target == "cuda" else 4, np.random.default_rng(0)
    problem, x, u = arm.model(steps)
    compiling, solver = timed(lambda: problem.compile(target=target, method="sqp"))
    starts = np.array([arm.guess(steps, seed) for seed in range(count)])
    for library in ("numpy", "cupy") if target == "cuda" else ("numpy",):
        xp, times = importlib.import_module(library), []
        first, plans = timed(lambda xp=xp: solver.solve_batch({x: xp.asarray(starts)}, max_iter=40))
        for _ in range(11):
            now = plans[x][:, 1] + xp.asarray(rng.normal(0, 1e-3, (count, 14)))

            def step(now=now, plans=plans):
                plans = solver.solve_batch(params={"now": now}, warm_start=plans.shifted(), max_iter=1)
                return plans, float(abs(plans[u][:, 0]).max())

            seconds, (plans, torque) = timed(step)
            assert torque <= arm.TORQUES.max() and (plans.nit == 1).all()
            times.append(1e3 * seconds)
        row = {"One SQP step of": f"{count} arms, N = {steps}", "Arrays of": library}
        row |= {"Median, ms": np.median(times[1:]), "Worst, ms": max(times[1:]), "The first, ms": times[0]}
        yield row | {"Compile and plans, s": compiling + first}
        compiling = 0
