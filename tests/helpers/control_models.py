"""Small optimal-control problems, each written in another of the ways that users have."""

import numpy as np

import caspar as cp

N, H, START = 12, 0.1, np.array([1.0, 0.5])


def rate(x, u):
    """Van der Pol's oscillator."""
    return cp.stack([x[1], (1 - x[0] ** 2) * x[1] - x[0] + u[0]])


def unknowns(n=N, **states):
    return cp.Symbol("x", value=np.tile(START, (n + 1, 1)), **states), cp.Symbol("u", (n, 1), lower=-1, upper=1)


def squares(*parts):
    return sum(cp.Sum(part**2) for part in parts)


def by_scheme(scheme):
    def model(n=N):
        x, u = unknowns(n)
        return cp.Problem(squares(x, u), [x[0] == START, cp.FiniteDifference(rate, x, u, H, scheme)])

    return model


def controls_at_both_ends(n=N):
    x, u = unknowns(n)[0], cp.Symbol("u", (n + 1, 1), lower=-1, upper=1)
    return cp.Problem(squares(x, u), [x[0] == START, cp.FiniteDifference(rate, x, u, H, "trapezoid")])


def flat_loop(n=N):
    z = cp.Symbol("z", 3 * n + 2)
    x, u = [z[3 * k : 3 * k + 2] for k in range(n + 1)], [z[3 * k + 2 : 3 * k + 3] for k in range(n)]
    return cp.Problem(squares(z), [x[0] == START, *(x[k + 1] == x[k] + H * rate(x[k], u[k]) for k in range(n))])


def uneven_loop(n=N):
    """The steps' rows are not evenly spaced, and too few to be re-rolled."""
    (x, u), constraints = unknowns(2 * n), []
    for k in range(2 * n):
        constraints.append(x[k + 1] == x[k] + H * rate(x[k], u[k]))
        constraints += [x[k] @ x[k] <= 4] * (k % 3 == 0)
    return cp.Problem(squares(x, u), [*constraints, x[0] == START])


def short_loop(n=N):
    p, v, u = cp.Symbol("p", 7), cp.Symbol("v", 7), cp.Symbol("u", 6, lower=-1, upper=1)
    constraints = [p[0] == 1, v[0] == 0]
    for k in range(6):
        constraints.append(p[k + 1] == p[k] + H * v[k])
        constraints.append(v[k + 1] == v[k] + H * u[k])
    return cp.Problem(squares(p, v, u), constraints)


def by_index_arrays(n=N):
    (x, u), k = unknowns(n), np.arange(n)
    return cp.Problem(squares(x, u), [x[0] == START, x[k + 1] == x[k] + H * cp.vmap(rate)(x[k], u[k])])


def symbol_for_each_step(n=N):
    """The first state is data, so the first step differs from the others."""
    x = [START, *(cp.Symbol(f"x{k}", 2) for k in range(n))]
    u = [cp.Symbol(f"u{k}", 1, lower=-1, upper=1) for k in range(n)]
    return cp.Problem(squares(*x[1:], *u), [x[k + 1] == x[k] + H * rate(x[k], u[k]) for k in range(n)])


def time_on_the_last_axis(n=N):
    a, b = np.array([[1, H, 0], [0, 1, H], [0, 0, 0.9]]), np.array([[0, 0], [H, 0], [0, H]])
    x, u = cp.Symbol("x", (3, n + 1)), cp.Symbol("u", (2, n), lower=-1, upper=1)
    return cp.Problem(squares(x, u), [x[:, 0] == [1, 1, 0], x[:, 1:] == a @ x[:, :-1] + b @ u])


def an_equation_for_each_state(n=N):
    p, v, force = cp.Symbol("p", n + 1), cp.Symbol("v", n + 1), cp.Symbol("force", n)
    steps = [(p[1:] - p[:-1]) / H == v[:-1], 80 * (v[1:] - v[:-1]) / H == force - 30 * cp.sin(p[:-1])]
    return cp.Problem(squares(force), [*steps, p[0] == 0, v[0] == 0, p[-1] == 1, v[-1] == 0])


def ends_held_by_bounds(n=N):
    lower, upper = np.full((n + 1, 2), -np.inf), np.full((n + 1, 2), np.inf)
    lower[0] = upper[0] = START
    lower[-1] = upper[-1] = [0.8, -0.7]
    x, u = unknowns(n, lower=lower, upper=upper)
    return cp.Problem(squares(u), [cp.FiniteDifference(rate, x, u, H)])


def soft_limits_and_rates(n=N):
    (x, u), slack = unknowns(n), cp.Symbol("slack", n, lower=0)
    limits = [x[1:, 1] >= -0.3 - slack, x[1:, 1] <= 0.3 + slack]
    cost = squares(x, u, 3 * (u[1:] - u[:-1])) + 5 * slack.sum()
    return cp.Problem(cost, [x[0] == START, cp.FiniteDifference(rate, x, u, H), *limits])


def free_final_time(n=N):
    (x, u), time = unknowns(n), cp.Symbol("time", value=2.0, lower=0.1)
    return cp.Problem(time + 0.01 * squares(u), [x[0] == START, x[-1] == 0, cp.FiniteDifference(rate, x, u, time / n)])


def thrust_in_a_cone(n=N):
    x, u = cp.Symbol("x", (n + 1, 4)), cp.Symbol("u", value=np.tile([0, 1.0], (n, 1)))
    flight = cp.FiniteDifference(lambda x, u: cp.concatenate([x[2:], u - [0, 1]]), x, u, 6 / n)
    limits = [cp.norm(u, axis=1) <= 1.5, x[0] == [2, 3, 0, -0.5], x[-1] == 0]
    return cp.Problem(cp.norm(u, axis=1).sum() + 0.01 * squares(x), [flight, *limits])


def attitude(n=N):
    turn = cp.SO3.symbol("turn", value=cp.evaluate(cp.SO3.exp(np.zeros((n + 1, 3))).data))
    spin, torque = cp.Symbol("spin", (n + 1, 3)), cp.Symbol("torque", (n, 3))
    steps = [(turn[:-1].inverse() @ turn[1:]).log() == H * spin[:-1], spin[1:] == spin[:-1] + H * torque]
    miss = (cp.SO3.exp(np.array([0.6, -0.4, 0.9])).inverse() @ turn[-1]).log()
    return cp.Problem(100 * squares(miss, spin[-1]) + 0.1 * squares(torque), [*steps, turn[0].log() == 0, spin[0] == 0])


def estimation(n=N):
    """The first state and a bias are unknown."""
    x, noise, bias = unknowns(n)[0], cp.Symbol("noise", (n, 1)), cp.Symbol("bias")
    seen = np.cos(H * np.arange(n + 1))
    step = cp.FiniteDifference(lambda x, w: rate(x, w + bias), x, noise, H)
    return cp.Problem(squares(10 * (x[:, 0] - seen), noise, bias), [step])


def two_phases(n=N):
    x, u = unknowns(2 * n)
    first = cp.FiniteDifference(rate, x[: n + 1], u[:n], H)
    second = cp.FiniteDifference(lambda x, u: cp.stack([x[1], 2 * u[0] - cp.sin(x[0])]), x[n:], u[n:], H)
    return cp.Problem(squares(x, u), [second, first, x[0] == START])


def periodic(n=N):
    x, u = unknowns(n)
    target = np.sin(2 * np.pi * np.arange(n + 1) / n)
    return cp.Problem(squares(x[:, 0] - target, u), [x[0] == x[-1], cp.FiniteDifference(rate, x, u, 0.4)])


def budget(n=N):
    """One row reads the whole horizon."""
    x, u = unknowns(8 * n)
    return cp.Problem(squares(x), [x[0] == START, cp.FiniteDifference(rate, x, u, H), squares(u) <= 3])


#: Each with the states, controls and inner unknowns of a stage.
STAGED = {
    "rk4": (by_scheme("rk4"), (2, 1, 0)),
    "backward-euler": (by_scheme("backward-euler"), (2, 1, 0)),
    "radau": (by_scheme("radau"), (2, 1, 6)),
    "gauss": (by_scheme("gauss"), (2, 1, 6)),
    **{
        model.__name__: (model, sizes)
        for model, sizes in [
            (controls_at_both_ends, (3, 1, 0)),
            (flat_loop, (2, 1, 0)),
            (uneven_loop, (2, 1, 0)),
            (short_loop, (2, 1, 0)),
            (by_index_arrays, (2, 1, 0)),
            (symbol_for_each_step, (2, 1, 0)),
            (time_on_the_last_axis, (3, 2, 0)),
            (an_equation_for_each_state, (2, 1, 0)),
            (ends_held_by_bounds, (2, 1, 0)),
            (soft_limits_and_rates, (3, 2, 0)),
            (free_final_time, (3, 1, 0)),
            (thrust_in_a_cone, (4, 4, 4)),
            (attitude, (6, 3, 0)),
            (estimation, (3, 1, 0)),
            (two_phases, (2, 1, 0)),
            (periodic, (4, 1, 0)),
        ]
    },
}
