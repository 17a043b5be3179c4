"""Fly a quadrotor around a sphere to a goal, with little control effort.

    python examples/quadrotor.py [--steps N] [--loop] [--seed S] [--plot PNG]

The same problem is written twice: on whole arrays, and as a Python loop over slices of flat vectors.
A state is position, velocity, the quaternion (w, x, y, z) and body rates. A control is thrust and three torques.
"""

import argparse

import numpy as np

import caspar as cp

HORIZON, MASS, GRAVITY, INERTIA = 10.0, 1.0, 9.81, np.array([0.02, 0.02, 0.04])
START, GOAL = np.array([0.0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0]), np.array([8.0, 6, 3])
CENTRE, RADIUS = np.array([4.12, 2.84, 2.05]), 0.5
HOVER = np.array([MASS * GRAVITY, 0, 0, 0])
LOWER, UPPER = np.array([2, -3e-4, -3e-4, -3e-4]), np.array([15, 3e-4, 3e-4, 3e-4])
#: Ipopt's optimal cost, by the number of steps. At 1000 it stopped 2e-5 (relative) above the minimum.
OPTIMA = {100: 0.062510328887, 1000: 0.06254313}


def dynamics(x, u):
    """dx/dt, for numbers and for symbols."""
    v, q, w = x[3:6], x[6:10], x[10:]
    qw, qx, qy, qz = q
    up = np.stack([2 * (qx * qz + qw * qy), 2 * (qy * qz - qw * qx), qw**2 - qx**2 - qy**2 + qz**2]) / (q @ q)
    acceleration = u[0] / MASS * up - [0, 0, GRAVITY]
    turning = np.append(-q[1:] @ w, qw * w + np.cross(q[1:], w)) / 2
    return np.concatenate([v, acceleration, turning, (u[1:] - np.cross(w, INERTIA * w)) / INERTIA])


def step(x, u, h):
    k1 = dynamics(x, u)
    k2 = dynamics(x + h / 2 * k1, u)
    k3 = dynamics(x + h / 2 * k2, u)
    k4 = dynamics(x + h * k3, u)
    return x + h * (k1 + 2 * k2 + 2 * k3 + k4) / 6


def effort(u):
    return (u[0] - MASS * GRAVITY) ** 2 + 1e4 * cp.Sum(u[1:] ** 2)


def miss(x, goal=GOAL):
    return 100 * cp.Sum((x[:3] - goal) ** 2) + 10 * cp.Sum(x[3:6] ** 2) + 10 * cp.Sum(x[7:] ** 2)


def guess(n, seed=None, goal=GOAL):
    """States and controls: hovering along the straight line or, with a seed, random numbers."""
    if seed is not None:
        rows = np.random.default_rng(seed).standard_normal((n + 1, 17))
        return rows[:, :13], rows[:-1, 13:]
    states = np.tile(START, (n + 1, 1))
    states[:, :3] = np.linspace(START[:3], goal, n + 1)
    return states, np.tile(HOVER, (n, 1))


def flat_guess(n, seed=None):
    """`x0` for either form."""
    return np.concatenate(guess(n, seed), axis=None)


def on_arrays(n, goal=GOAL, correction=None):
    """`correction(x, u)` is added to each step, as a learned model of what the dynamics miss would be."""
    h, (states, controls) = HORIZON / n, guess(n)
    x, u = cp.Symbol("x", value=states), cp.Symbol("u", value=controls, lower=LOWER, upper=UPPER)
    problem = cp.Problem(h * cp.vmap(effort)(u).sum() + miss(x[-1], goal))
    problem.add_constraint(x[0] == START, "start")
    if correction is None:
        problem.add_constraint(cp.FiniteDifference(dynamics, x, u, h), "dynamics")
    else:
        problem.add_constraint(x[1:] == cp.vmap(lambda x, u: step(x, u, h) + correction(x, u))(x[:-1], u), "dynamics")
    problem.add_constraint(cp.Sum((x[1:, :3] - CENTRE) ** 2, axis=1) >= RADIUS**2, "obstacle")
    return problem, x, u


def as_loop(n):
    h, (states, controls) = HORIZON / n, guess(n)
    x, u = cp.Symbol("x", value=states.ravel()), cp.Symbol("u", value=controls.ravel())
    cost, constraints = miss(x[-13:]), [x[:13] == START]
    for k in range(n):
        now, then, control = x[13 * k : 13 * k + 13], x[13 * k + 13 : 13 * k + 26], u[4 * k : 4 * k + 4]
        cost += h * effort(control)
        constraints += [then == step(now, control, h), cp.Sum((then[:3] - CENTRE) ** 2) >= RADIUS**2]
        constraints += [control >= LOWER, control <= UPPER]
    return cp.Problem(cost, constraints), x, u


def fly(controls):
    """The states that these controls lead to, by SciPy's integrator."""
    from scipy.integrate import solve_ivp  # which takes longer to import than the solve takes

    states = [START]
    for u in controls:
        flight = solve_ivp(lambda _, x, u=u: dynamics(x, u), (0, HORIZON / len(controls)), states[-1], rtol=1e-9)
        states.append(flight.y[:, -1])
    return np.array(states)


def draw(path, states, controls):
    from matplotlib.figure import Figure
    from matplotlib.patches import Circle

    figure = Figure(figsize=(11, 5), layout="constrained")
    axes = figure.subplot_mosaic([["path", "thrust"], ["path", "torque"]])
    above, thrust, torque = axes["path"], axes["thrust"], axes["torque"]
    above.add_patch(Circle(CENTRE[:2], RADIUS, color="C3", alpha=0.3, linewidth=0, label="obstacle"))
    above.plot(*np.c_[START[:2], GOAL[:2]], ":", color="0.5", label="straight line")
    above.plot(*states.T[:2], ".-", markersize=4, linewidth=0.8, label="flight")
    above.set(title="The flight from above", xlabel="x (m)", ylabel="y (m)", aspect=1)
    above.legend()
    times = np.linspace(0, HORIZON, len(states))
    thrust.stairs(controls[:, 0], times, baseline=None)
    thrust.set(title="Controls", ylabel="thrust (N)", xlim=(0, HORIZON))
    for name, values in zip("xyz", controls.T[1:]):
        torque.stairs(1e3 * values, times, baseline=None, label=name)
    torque.hlines([1e3 * LOWER[1], 1e3 * UPPER[1]], 0, HORIZON, "0.5", ":", zorder=0, label="limits")
    torque.set(xlabel="time (s)", ylabel="torque (mN·m)", xlim=(0, HORIZON), ylim=(-0.35, 0.5))
    torque.legend(ncols=4, loc="upper center")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--loop", action="store_true", help="write the problem as a Python loop")
    parser.add_argument("--seed", type=int, help="start from random numbers")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    problem, x, u = (as_loop if args.loop else on_arrays)(args.steps)
    result = problem.solve(flat_guess(args.steps, args.seed), target=args.target)
    print(f"Cost {result.cost:.9f}, {result.status} in {result.nit} iterations and {1e3 * result.seconds.solve:.0f} ms")

    states, controls = result[x].reshape(-1, 13), result[u].reshape(-1, 4)
    flown = fly(controls)[:, :3]
    drift, clearance = np.abs(flown - states[:, :3]).max(), np.linalg.norm(flown - CENTRE, axis=1).min()
    print(f"Flown by SciPy: within {drift:.1e} m of the plan, and {clearance:.6f} m from the obstacle's centre")
    if args.plot:
        draw(args.plot, states, controls)
    assert result.success and drift < 1e-3 and clearance > RADIUS - 1e-3
    if args.steps in OPTIMA:
        print(f"Ipopt's cost is {OPTIMA[args.steps]:.9f}")
        assert -3e-5 < result.cost / OPTIMA[args.steps] - 1 < (1e-5 if args.seed is None else 1e-2)


if __name__ == "__main__":
    main()
