"""Plan a 7-joint arm's reach around obstacles from many starts at once, and follow the best plan in closed loop.

    python examples/arm.py [--steps N] [--starts K] [--plot PNG]

The rigid-body dynamics are the functions below, for numbers and for symbols. A state is the joints' angles and
speeds, and a control is their torques. The real arm carries a load that the model does not know of.
"""

import argparse

import numpy as np

import caspar as cp

#: For each link: the axis of its joint; where the joint is on the link before; and its mass, centre of mass, and
#: moments of inertia about that.
AXES = [2, 1, 2, 1, 2, 1, 2]
OFFSETS = np.outer([0.16, 0.2, 0.2, 0.22, 0.18, 0.22, 0.08], [0, 0, 1])
MASSES = np.array([4, 4, 3, 2.7, 1.7, 1.8, 1.5])
CENTRES = 0.01 * np.array([[0, -3, 12], [0, 4, 6], [0, 3, 13], [0, -3, 7], [0, -2, 8], [0, 0, 1], [1, 0, 8]])
MOMENTS = 0.01 * np.array([[10, 9, 2], [5, 4, 2], [8, 7, 1], [3, 3, 1], [2, 2, 1], [1, 1, 1], [1, 1, 1]])
HAND, GRAVITY = np.array([0, 0, 0.15]), np.array([0, 0, 9.81])
TORQUES = np.array([80.0, 80, 40, 40, 20, 10, 10])

DURATION, START, GOAL = 1.6, np.array([-0.9, 0.7, 0, 1.2, 0, 0.6, 0, *np.zeros(7)]), np.array([0.4, 0.55, 0.45])
#: Spheres, with room for the arm's own thickness.
OBSTACLES, RADIUS = np.array([[0.62, 0, 0.45], [0.5, 0.1, 0.85]]), 0.22


def turned(vector, axis, sin, cos):
    """A vector turned about a coordinate axis."""
    entries, i, j = list(vector), (axis + 1) % 3, (axis + 2) % 3
    entries[i], entries[j] = cos * vector[i] - sin * vector[j], sin * vector[i] + cos * vector[j]
    return np.stack(entries)


def inverse_dynamics(q, v, a, gravity=GRAVITY, masses=MASSES):
    """The torques that give the accelerations a, by the recursive Newton-Euler algorithm in each link's frame."""
    sin, cos, units = np.sin(q), np.cos(q), np.eye(3)
    spin, turning, acceleration, loads = np.zeros(3), np.zeros(3), gravity, []
    for k, axis in enumerate(AXES):
        acceleration = acceleration + np.cross(turning, OFFSETS[k]) + np.cross(spin, np.cross(spin, OFFSETS[k]))
        spin, turning, acceleration = (turned(e, axis, -sin[k], cos[k]) for e in (spin, turning, acceleration))
        turning = turning + a[k] * units[axis] + v[k] * np.cross(spin, units[axis])
        spin = spin + v[k] * units[axis]
        force = masses[k] * (acceleration + np.cross(turning, CENTRES[k]) + np.cross(spin, np.cross(spin, CENTRES[k])))
        loads.append((force, MOMENTS[k] * turning + np.cross(spin, MOMENTS[k] * spin) + np.cross(CENTRES[k], force)))
    force, moment, torques = np.zeros(3), np.zeros(3), []
    for k, axis in reversed(list(enumerate(AXES))):
        force, moment = force + loads[k][0], moment + loads[k][1]
        torques.insert(0, moment[axis])
        force = turned(force, axis, sin[k], cos[k])
        moment = turned(moment, axis, sin[k], cos[k]) + np.cross(OFFSETS[k], force)
    return np.stack(torques)


def mass_matrix(q, masses=MASSES):
    """Each column holds the torques for one joint's acceleration alone. The upper triangle is the cheaper."""
    columns = [inverse_dynamics(q, np.zeros(7), unit, np.zeros(3), masses) for unit in np.eye(7)]
    return np.stack([np.stack([columns[min(i, j)][max(i, j)] for j in range(7)]) for i in range(7)])


def forward_dynamics(q, v, u, masses=MASSES):
    return np.linalg.solve(mass_matrix(q, masses), u - inverse_dynamics(q, v, np.zeros(7), GRAVITY, masses))


def step(x, a, h):
    """Semi-implicit Euler."""
    v = x[7:] + h * a
    return np.concatenate([x[:7] + h * v, v])


def position(q, link=6, point=HAND):
    """Where a point of a link is."""
    for k in range(link, -1, -1):
        point = turned(point, AXES[k], np.sin(q[k]), np.cos(q[k])) + OFFSETS[k]
    return point


def clearances(q):
    """Of the elbow, the wrist and the hand, from each obstacle."""
    points = position(q, 2, OFFSETS[3]), position(q, 4, OFFSETS[5]), position(q)
    return np.stack([np.linalg.norm(point - centre) - RADIUS for point in points for centre in OBSTACLES])


def guess(n, seed=None):
    """The states of an arm that stays at the start or, with a seed, swings out to a random pose and back."""
    swing = np.zeros(7) if seed is None else np.random.default_rng(seed).normal(0, 0.8, 7)
    phases = np.linspace(0, np.pi, n + 1)[:, None]
    return START + np.c_[np.sin(phases) ** 2 * swing, np.sin(2 * phases) * np.pi / DURATION * swing]


def model(n=64, accelerations=None, weight=None):
    """The problem, its states and its torques. `now` and `goal` are parameters.

    The accelerations are unknowns, which inverse dynamics tie to the torques; or else `accelerations(q, v, u)` gives
    them, as `forward_dynamics` does. With a `weight`, the obstacles are a penalty.
    """
    h, now, goal = DURATION / n, cp.Parameter("now", value=START), cp.Parameter("goal", value=GOAL)
    holding = inverse_dynamics(START[:7], np.zeros(7), np.zeros(7))
    x = cp.Symbol("x", value=guess(n))
    u = cp.Symbol("u", value=np.tile(holding, (n, 1)), lower=-TORQUES, upper=TORQUES)
    q, v = x[:-1, :7], x[:-1, 7:]
    running = 10 * cp.Sum((cp.vmap(position)(q) - goal) ** 2) + 0.3 * cp.Sum(v**2) + 0.1 * cp.Sum((u / TORQUES) ** 2)
    problem = cp.Problem(h * running + 100 * cp.Sum((position(x[-1, :7]) - goal) ** 2) + cp.Sum(x[-1, 7:] ** 2))
    problem.add_constraint(x[0] == now, "start")
    if accelerations is None:
        a = cp.Symbol("a", (n, 7))
        problem.add_constraint(u == cp.vmap(inverse_dynamics)(q, v, a), "torques")
    else:
        a = cp.vmap(accelerations)(q, v, u)
    problem.add_constraint(x[1:] == cp.vmap(step, (0, 0, None))(x[:-1], a, h), "dynamics")
    problem.add_constraint(cp.vmap(clearances)(x[1:, :7]) >= 0, "obstacles", weight)
    return problem, x, u


def closed_loop(solver, plan, x, u, samples):
    """The states and torques of the real arm, with one iteration for each sample."""
    h, masses = DURATION / len(u), MASSES + np.eye(7)[6] * 0.02
    states, torques = [START], []
    for k in range(samples):
        state = states[-1]
        plan = solver.solve(params={"now": state}, warm_start=plan.shifted(), max_iter=1) if k else plan
        torques.append(plan[u][0])
        states.append(step(state, forward_dynamics(state[:7], state[7:], torques[-1], masses), h))
    return np.array(states), np.array(torques)


def draw(path, plans, states, torques, h):
    from matplotlib.figure import Figure
    from matplotlib.patches import Circle

    figure = Figure(figsize=(11, 5), layout="constrained")
    axes = figure.subplot_mosaic([["hand", "distance"], ["hand", "torque"]])
    front, distance, torque = axes["hand"], axes["distance"], axes["torque"]
    for centre in OBSTACLES:
        front.add_patch(Circle(centre[1:], RADIUS, color="C3", alpha=0.2, linewidth=0))
    for k, plan in enumerate(plans):
        front.plot(*np.transpose([position(q)[1:] for q in plan]), color="0.7", label=None if k else "plans")
    hand, times = np.array([position(q) for q in states[:, :7]]), h * np.arange(len(states))
    front.plot(*hand.T[1:], ".-", markersize=4, label="closed loop")
    front.plot(*GOAL[1:], "k*", label="goal")
    front.set(title="The hand and the obstacles from the front", xlabel="y (m)", ylabel="z (m)", aspect=1)
    front.legend()
    distance.plot(times, np.linalg.norm(hand - GOAL, axis=1), label="to the goal")
    distance.plot(times, [clearances(q).min() for q in states[:, :7]], label="to the nearest obstacle")
    distance.set(title="In closed loop", ylabel="distance (m)")
    distance.legend()
    torque.step(times[:-1], torques, where="post")
    torque.set(xlabel="time (s)", ylabel="torques (N·m)")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--starts", type=int, default=8)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    problem, x, u = model(args.steps)
    solver = problem.compile(target=args.target, method="sqp")
    plans = solver.solve_batch({x: np.array([guess(args.steps, seed) for seed in range(args.starts)])})
    best = plans.member(int(np.argmin(np.where(plans.success, plans.cost, np.inf))))
    costs = ", ".join(dict.fromkeys(f"{cost:.3f}" for cost in np.sort(plans.cost[plans.success])))
    print(f"{plans.success.sum()} of {len(plans)} plans converged in {plans.seconds.solve:.2f} s, to costs of {costs}")

    states, torques = closed_loop(solver, best, x, u, args.steps * 3 // 2)
    miss, nearest = np.linalg.norm(position(states[-1, :7]) - GOAL), min(clearances(q).min() for q in states[:, :7])
    print(f"In closed loop the hand ends {1e3 * miss:.0f} mm from the goal. The least clearance is {nearest:.4f} m")
    if args.plot:
        draw(args.plot, plans[x][plans.success, :, :7], states, torques, DURATION / args.steps)
    assert plans.success.mean() > 0.5 and miss < 0.05 and nearest > -0.005 and (abs(torques) <= TORQUES).all()


if __name__ == "__main__":
    main()
