"""Share out many wrenches among a quadruped's feet, within their friction cones. Some feet are lifted.

    python examples/foot_forces.py [--count N] [--plot PNG]

A wrench is the force and the torque that the body needs. One compiled model serves every wrench and stance.
"""

import argparse

import numpy as np

import caspar as cp

FEET = np.array([[0.3, 0.2, -0.4], [0.3, -0.2, -0.4], [-0.3, 0.2, -0.4], [-0.3, -0.2, -0.4]])
FRICTION, MOST, EFFORT = 0.6, 150.0, 1e-3
#: From the twelve forces to their wrench.
GRASP = np.hstack([np.vstack([np.eye(3), np.cross(foot, np.eye(3)).T]) for foot in FEET])
#: Which feet are down: all, a diagonal pair as in a trot, or three as in a walk.
STANCES = np.vstack([np.ones((2, 4)), [[1, 0, 0, 1], [0, 1, 1, 0]], 1 - np.eye(4)])


def model():
    """The problem and its forces. Its parameters are named "wrench" and "contact"."""
    wrench, contact = cp.Parameter("wrench", 6), cp.Parameter("contact", value=np.ones(4))
    forces = cp.Symbol("forces", (4, 3))
    problem = cp.Problem(cp.Sum((GRASP @ forces.reshape(12) - wrench) ** 2) + EFFORT * cp.Sum(forces**2))
    problem.add_constraint(cp.norm(forces[:, :2], axis=1) <= FRICTION * forces[:, 2], "friction")
    problem.add_constraint([forces[:, 2] >= 0, forces[:, 2] <= MOST * contact])
    return problem, forces


def demands(count, seed=0):
    """Parameters for a batch: the weight of 20 kg with random pushes, in random stances."""
    rng = np.random.default_rng(seed)
    wrenches = rng.normal([0, 0, 200, 0, 0, 0], [40, 40, 40, 10, 10, 10], (count, 6))
    return {"wrench": wrenches, "contact": rng.choice(STANCES, count)}


def violations(forces, contact):
    sideways, up = np.linalg.norm(forces[..., :2], axis=-1), forces[..., 2]
    return np.max([sideways - FRICTION * up, -up, up - MOST * contact], axis=(0, -1))


def gaps(forces, wrench, contact):
    """At most how far each cost is above its minimum: it is convex, so it lies above its tangent plane."""
    slopes = 2 * ((forces.reshape(-1, 12) @ GRASP.T - wrench) @ GRASP).reshape(forces.shape) + 2 * EFFORT * forces
    at_rim = MOST * contact * (slopes[..., 2] - FRICTION * np.linalg.norm(slopes[..., :2], axis=-1))
    return np.sum(slopes * forces, axis=(-2, -1)) - np.minimum(at_rim, 0).sum(axis=-1)


def draw(path, forces, contact):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, down in zip(figure.subplots(1, 3, sharey=True), (4, 3, 2)):
        feet = forces[contact.sum(axis=1) == down].reshape(-1, 3)[:2000]
        axes.plot([0, FRICTION * MOST, 0], [0, MOST, MOST], color="0.5", linewidth=1)
        axes.plot(np.linalg.norm(feet[:, :2], axis=1), feet[:, 2], ".", markersize=3)
        axes.set(title=f"{down} feet down", xlabel="sideways force (N)")
    figure.axes[0].set(ylabel="upward force (N)")
    figure.suptitle("Every foot's force stays within its friction cone")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    (problem, forces), params = model(), demands(args.count)
    result = problem.compile(target=args.target).solve_batch(params=params)
    print(f"{result.message}\n{args.count / result.seconds.solve:,.0f} problems a second on {result.target}")

    found, solved = result[forces], result.success
    gap = (gaps(found, **params) / np.maximum(result.cost, 1))[solved].max()
    violation = violations(found, params["contact"])[solved].max()
    print(f"By NumPy, each is within {gap:.1e} of its least cost (relative) and {violation:.1e} N of its limits")
    if args.plot:
        draw(args.plot, found, params["contact"])
    assert solved.all() and gap < 1e-6 and violation < 1e-7


if __name__ == "__main__":
    main()
