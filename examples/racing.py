"""Race a car around a spline track, by model-predictive control with one iteration for each sample.

    python examples/racing.py [--steps N] [--plot PNG]

A state is the distance along the centre line, the offset to its left, the heading relative to it, the speed and the
steering angle. A control is the acceleration and the rate of steering. Gusts push the real car about.
"""

import argparse

import numpy as np
from scipy.interpolate import CubicSpline

import caspar as cp

CORNERS = 10.0 * np.array([[0, 0], [5, -0.4], [10, 0], [12, 3.5], [9.5, 6], [6, 4.5], [3, 7], [-1.5, 6.5], [-3, 2.5]])
HALF_WIDTH, WHEELBASE, DRAG, GRIP, STEP = 3.0, 2.7, 0.004, 9.0, 0.08
LOWER, UPPER, START = np.array([-8, -1.0]), np.array([4, 1.0]), np.array([0, 0, 0, 10.0, 0])
#: The car chases a point that it would reach at this speed. The weights of the states and of the controls.
PACE, WEIGHTS, EFFORTS = 35, np.array([0, 0.02, 1, 0, 1]), np.array([0.02, 2])


def centre_line(knots=60):
    """Distances along a closed curve through the corners, and its points and curvatures there."""
    curve = CubicSpline(np.linspace(0, 1, len(CORNERS) + 1), [*CORNERS, CORNERS[0]], bc_type="periodic")
    points = curve(np.linspace(0, 1, 50 * knots + 1))
    distances = np.append(0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum())
    (dx, dy), (ddx, ddy) = (curve(np.linspace(0, 1, knots + 1) % 1, order).T for order in (1, 2))
    return distances[::50], np.r_[points[:-1:50], points[:1]], (dx * ddy - dy * ddx) / np.hypot(dx, dy) ** 3


KNOTS, POINTS, CURVATURES = centre_line()
LENGTH, CURVATURE = KNOTS[-1], CubicSpline(KNOTS, CURVATURES, bc_type="periodic")


def dynamics(x, u, curvature=CURVATURE):
    """dx/dt of a kinematic bicycle, in the track's coordinates."""
    offset, heading, speed, bend = x[1], x[2], x[3], curvature(x[0])
    progress = speed * np.cos(heading) / (1 - offset * bend)
    turning = speed * np.tan(x[4]) / WHEELBASE - bend * progress
    return [progress, speed * np.sin(heading), turning, u[0] - DRAG * speed**2, u[1]]


def usage(x):
    """The shares of the track's width and of the grip that the car uses. Both must stay within ±1."""
    return [x[1] / HALF_WIDTH, x[3] ** 2 * np.tan(x[4]) / (WHEELBASE * GRIP)]


def guess(n):
    """Along the centre line at the first speed."""
    distances = START[3] * STEP * np.arange(n + 1)
    return np.c_[distances, np.zeros((n + 1, 2)), np.full(n + 1, START[3]), np.zeros(n + 1)]


def model(n=40):
    """The problem, its states and its controls. `now` is a parameter. The track's edges and the grip are soft."""
    x, u = cp.Symbol("x", value=guess(n)), cp.Symbol("u", (n, 2), lower=LOWER, upper=UPPER)
    slack, now = cp.Symbol("slack", (n, 2), lower=0), cp.Parameter("now", value=START)
    behind = now[0] + PACE * STEP * n - x[-1, 0]
    cost = 0.02 * behind**2 + cp.Sum(WEIGHTS * x[1:] ** 2) + cp.Sum(EFFORTS * u**2) + 100 * cp.Sum(slack + slack**2)

    def rates(x, u):
        return dynamics(x, u, lambda s: cp.spline(KNOTS, CURVATURES, s, periodic=True))

    shares = cp.vmap(usage)(x[1:])
    limits = [shares <= 1 + slack, shares >= -1 - slack]
    return cp.Problem(cost, [x[0] == now, cp.FiniteDifference(rates, x, u, STEP), *limits]), x, u


def plant(x, u, rng):
    """The real car, a sample later."""
    for _ in range(4):
        x = x + STEP / 4 * np.array(dynamics(x + STEP / 8 * np.array(dynamics(x, u)), u))
    return x + rng.normal(0, [0, 0.01, 0.002, 0.03, 0])


def lap(solver, u):
    """The states and controls of one lap, and the seconds that each step took."""
    rng, states, controls, seconds, last = np.random.default_rng(0), [START], [], [], solver.solve()
    while states[-1][0] < LENGTH and len(states) < 1000:
        controls.append(last[u][0])
        states.append(plant(states[-1], controls[-1], rng))
        last = solver.solve(params={"now": states[-1]}, warm_start=last.shifted(), max_iter=1)
        seconds.append(last.seconds.setup + last.seconds.solve)
    return np.array(states), np.array(controls), seconds


def draw(path, states, controls):
    from matplotlib.figure import Figure

    def placed(distances, offsets):
        line = CubicSpline(KNOTS, POINTS, bc_type="periodic")
        return (line(distances) + np.reshape(offsets, (-1, 1)) * line(distances, 1) @ [[0, 1], [-1, 0]]).T

    figure = Figure(figsize=(12, 5), layout="constrained")
    axes = figure.subplot_mosaic([["track", "speed"], ["track", "force"]], width_ratios=[3, 2])
    track, speed, force = axes["track"], axes["speed"], axes["force"]
    for side in (-HALF_WIDTH, HALF_WIDTH):
        track.plot(*placed(np.linspace(0, LENGTH, 500), side), color="0.4", linewidth=1)
    figure.colorbar(track.scatter(*placed(*states.T[:2]), 8, states[:, 3]), label="speed (m/s)", shrink=0.6)
    track.set(title="A lap in closed loop", xlabel="x (m)", ylabel="y (m)", aspect=1)
    speed.plot(states[:, 0], states[:, 3])
    speed.set(ylabel="speed (m/s)")
    force.plot(states[:-1, 0], controls[:, 0], label="forwards")
    force.plot(states[:, 0], GRIP * usage(states.T)[1], label="to the left")
    force.hlines([-GRIP, GRIP], 0, LENGTH, "0.5", ":", label="grip")
    force.set(xlabel="distance (m)", ylabel="acceleration (m/s²)", ylim=(-11, 15))
    force.legend(ncols=3, loc="upper center")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    problem, _, u = model(args.steps)
    states, controls, seconds = lap(problem.compile(target="cpu", method="sqp"), u)
    width, grip = np.abs(usage(states.T)).max(axis=1)
    print(f"A lap of {LENGTH:.0f} m in {STEP * len(controls):.1f} s, with {1e6 * np.median(seconds):.0f} µs a step")
    print(f"The car used {width:.0%} of the track's width, and {grip:.0%} of its grip")
    if args.plot:
        draw(args.plot, states, controls)
    assert states[-1, 0] >= LENGTH and STEP * len(controls) < 25 and max(width, grip) < 1.05


if __name__ == "__main__":
    main()
