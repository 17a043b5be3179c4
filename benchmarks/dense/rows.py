"""A network or a solve in each step of a trajectory, beside the same problem without it or with it written out."""

from itertools import pairwise

import numpy as np

import caspar as cp
from benchmarks.measuring import empty_cache, timed
from examples import quadrotor

STEPS = 100


def network(widths=(17, 64, 64, 13)):
    """With weights as PyTorch draws them."""
    rng = np.random.default_rng(0)
    layers = [rng.uniform(-1, 1, (m, n + 1)) / n**0.5 for n, m in pairwise(widths)]

    def forward(x, u):
        z = cp.concatenate([x, u])
        for layer in layers[:-1]:
            z = cp.tanh(layer[:, :-1] @ z + layer[:, -1])
        return layers[-1][:, :-1] @ z + layers[-1][:, -1]

    return forward


def module():
    import torch
    from torch.nn import Linear, Sequential, Tanh

    torch.manual_seed(0)
    return cp.NNModel(Sequential(Linear(17, 64), Tanh(), Linear(64, 64), Tanh(), Linear(64, 13)))


def flight(added=None, in_rates=None):
    """A correction that is `added` to each step is evaluated once, and one `in_rates` four times."""
    h = quadrotor.HORIZON / STEPS

    def rates(x, u):
        return quadrotor.dynamics(x, u) + 1e-4 * in_rates(x, u)

    problem, x, u = quadrotor.on_arrays(STEPS, correction=added and (lambda x, u: 1e-5 * added(x, u)))
    if in_rates:
        clear = cp.Sum((x[1:, :3] - quadrotor.CENTRE) ** 2, axis=1) >= quadrotor.RADIUS**2
        problem = cp.Problem(problem.objective, [x[0] == quadrotor.START, cp.FiniteDifference(rates, x, u, h), clear])
    return problem


def estimator(added=None):
    """The states of a flight, from noisy measurements of them."""
    rng, h = np.random.default_rng(0), 0.05
    controls, states = rng.normal(quadrotor.HOVER, [0.3, 1e-3, 1e-3, 1e-3], (STEPS, 4)), [quadrotor.START]
    for u in controls:
        states.append(quadrotor.step(states[-1], u, h))
    x = cp.Symbol("x", value=(seen := rng.normal(states, 0.01)))
    then = cp.vmap(lambda x, u: quadrotor.step(x, u, h) + (1e-3 * added(x, u) if added else 0))(x[:-1], controls)
    return cp.Problem(cp.least_squares(x - seen) + cp.least_squares(30 * (x[1:] - then)))


def ldl_by_hand(matrix, b):
    n, lower, d, y = len(b), {}, [], []
    for i in range(n):
        for j in range(i):
            lower[i, j] = (matrix[i, j] - sum(lower[i, k] * lower[j, k] * d[k] for k in range(j))) / d[j]
        d.append(matrix[i, i] - sum(lower[i, k] ** 2 * d[k] for k in range(i)))
        y.append(b[i] - sum(lower[i, k] * y[k] for k in range(i)))
    x = {}
    for i in reversed(range(n)):
        x[i] = y[i] / d[i] - sum(lower[k, i] * x[k] for k in range(i + 1, n))
    return cp.stack([x[i] for i in range(n)])


def arm(n, solve, steps=50):
    """A chain of n links swings from rest to a pose. Its accelerations are M(q)⁻¹·(u - c(q, v))."""
    k = np.arange(n)
    masses = 7 * (n - np.maximum(k[:, None], k)) / n**2

    def rates(x, u):
        q, v = x[:n], x[n:]
        angles = q[:, None] - q
        forces = u - (masses * cp.sin(angles)) @ v**2 - np.diag(masses) * cp.sin(q)
        return cp.concatenate([v, solve(masses * cp.cos(angles) + 0.2 * np.eye(n), forces)])

    x, u = cp.Symbol("x", (steps + 1, 2 * n)), cp.Symbol("u", (steps, n), lower=-3, upper=3)
    ends = [x[0] == 0, x[-1] == np.r_[np.linspace(0.5, 1, n), np.zeros(n)]]
    return cp.Problem(cp.Sum(u**2) / steps, [*ends, cp.FiniteDifference(rates, x, u, 3 / steps, "euler")])


def measured(problem, target):
    with empty_cache():
        solver = problem.compile(target=target)
        first = solver.solve()
        seconds, result = timed(solver.solve, 3)
    assert result.success
    times = {"Compile, s": first.seconds.compile, "Set-up, ms": 1e3 * first.seconds.setup, "Solve, ms": 1e3 * seconds}
    return times | {"Iterations": result.nit}, result.cost


def networks(target):
    families = {
        "Flight": {
            "none": flight,
            "NNModel, added to the step": lambda: flight(added=module()),
            "`tanh(W @ x + b)`, added to the step": lambda: flight(added=network()),
            "NNModel, inside RK4": lambda: flight(in_rates=module()),
        },
        "Estimator, by `lm`": {"none": estimator, "added to the step": lambda: estimator(network())},
    }
    for family, problems in families.items():
        rows = {name: measured(problem(), target)[0] for name, problem in problems.items()}
        for name, row in rows.items():
            ratio = row["Solve, ms"] / rows["none"]["Solve, ms"]
            yield {"Quadrotor": family, "17-64-64-13 network": name, **row, "Over none": ratio}


def arms(target):
    for n in (7, 12, 30):
        solves = {"`linsolve`": cp.linsolve} | ({"LDLᵀ written out": ldl_by_hand} if n < 30 else {})
        rows = {name: measured(arm(n, solve), target) for name, solve in solves.items()}
        assert np.ptp([cost for _, cost in rows.values()]) < 1e-6
        yield from ({"Joints": n, "Mass matrix by": name, **row} for name, (row, _) in rows.items())
