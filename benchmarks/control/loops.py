"""Closed loops under disturbances: what they cost, and how long a step takes, beside CasADi's Ipopt and Fatrop."""

from functools import partial
from time import perf_counter

import numpy as np

from benchmarks.control.machines import MACHINES
from benchmarks.measuring import timed

#: Runs with different disturbances.
SEEDS = 2


class Controller:
    """A step is timed from the measurement to the control, with the shift of the last plan."""

    def __init__(self, solver, u, max_iter=None):
        self.solver, self.u, self.max_iter = solver, u, max_iter
        solver.solve(warm_start=solver.solve(max_iter=0).shifted(), max_iter=1)  # the first shift finds the horizon

    def begin(self):
        self.last = self.solver.solve()
        return self.last[self.u][0]

    def step(self, state):
        began = perf_counter()
        self.last = self.solver.solve(params={"now": state}, warm_start=self.last.shifted(), max_iter=self.max_iter)
        control = self.last[self.u][0]
        return control, perf_counter() - began


def closed_loops(machine, controller):
    """The mean cost of a run, and the seconds of all steps. Each run's first plan is converged."""
    total, times = 0.0, []
    for seed in range(SEEDS):
        rng, state, control = np.random.default_rng(seed), machine.start, controller.begin()
        for sample in range(machine.samples):
            state, cost = machine.plant(state, control, sample, rng)
            control, seconds = controller.step(state)
            total += cost
            times.append(seconds)
    return total / SEEDS, np.array(times)


def beside_casadi(target):
    from benchmarks.peers import casadi_control

    for name, machine in MACHINES.items():
        (problem, _, u), runs = machine.model(), {}
        for kind in ("Ipopt", "Fatrop"):
            runs[f"{kind}, converged"] = timed(partial(casadi_control.Controller, name, kind))
        for method, caps in (("sqp", [1]), ("interior-point", [2, 3, None])):
            compiling, solver = timed(partial(problem.compile, target, method=method, options={"threads": 1}))
            for cap in caps:
                label = f"`{method}`, " + ("converged" if cap is None else f"`max_iter={cap}`")
                seconds, controller = timed(partial(Controller, solver, u, cap))
                runs[label] = compiling + seconds, controller
        best = None
        for label, (building, controller) in runs.items():
            cost, times = closed_loops(machine, controller)
            best = best or cost
            row = {"Machine": name, "Controller": label, "Cost over Ipopt's": f"{cost / best:.3f}"}
            quantiles = dict(zip(("Median, µs", "99th percentile", "Worst"), 1e6 * np.quantile(times, [0.5, 0.99, 1])))
            yield row | quantiles | {"Build, s": building}
