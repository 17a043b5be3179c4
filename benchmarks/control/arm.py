"""The 7-joint arm, beside Crocoddyl with Pinocchio."""

import numpy as np

from benchmarks.measuring import timed
from examples import arm

STEPS, WEIGHT, REPEATS = 64, 100, 5
GOALS = {"Between the obstacles": arm.GOAL, "In the open": np.array([0.3, -0.3, 0.8])}
#: Costs within this of each other count as equal.
NEAR = 1e-3


def beside_crocoddyl(target):
    from benchmarks.peers import crocoddyl_arm as peer

    for point in np.random.default_rng(0).normal(size=(20, 3, 7)):
        np.testing.assert_allclose(arm.forward_dynamics(*point), peer.accelerations(*point), rtol=1e-9)

    solvers = {}
    for form, accelerations in (("inverse dynamics", None), ("mass matrix and `solve`", arm.forward_dynamics)):
        problem, x, u = arm.model(STEPS, accelerations, WEIGHT)
        solvers[form] = problem.compile(target, method="sqp", options={"threads": 1})
    for name, goal in GOALS.items():
        costs = []
        for form, solver in solvers.items():
            seconds, result = timed(lambda solver=solver, goal=goal: solver.solve(params={"goal": goal}), REPEATS)
            assert result.success
            costs.append(result.cost)
            row = {"Solve, ms": 1e3 * seconds, "Iterations": result.nit, "Cost": f"{result.cost:.5f}"}
            yield {"Reach": name, "Solver": f"`sqp`, {form}"} | row | {"Compile, s": result.seconds.compile}
        solve = peer.solver(STEPS, WEIGHT, goal, x.value, u.value)
        costs_by_iteration = solve(100)
        enough = max(*costs, costs_by_iteration[-1]) * (1 + NEAR)
        fewest = 1 + next(k for k, cost in enumerate(costs_by_iteration) if cost <= enough)
        seconds, _ = timed(lambda solve=solve, fewest=fewest: solve(fewest, logged=False), REPEATS)
        row = {"Solve, ms": 1e3 * seconds, "Iterations": fewest, "Cost": f"{costs_by_iteration[fewest - 1]:.5f}"}
        yield {"Reach": name, "Solver": "Crocoddyl"} | row
