"""Trajectory problems as Python loops over slices of one flat vector, each written once for Caspar and CasADi.

A model takes a library `m`, which has `unknowns`, `equal`, `at_least`, `stack`, `squares`, `function`, `sin`, `cos`
and `exp`, and returns its cost. Unknowns and constraints come stage by stage, as Fatrop needs them.
"""

import numpy as np


def runge_kutta(rate, h):
    def step(x, u):
        k1 = rate(x, u)
        k2 = rate(x + h / 2 * k1, u)
        k3 = rate(x + h / 2 * k2, u)
        k4 = rate(x + h * k3, u)
        return x + h * (k1 + 2 * k2 + 2 * k3 + k4) / 6

    return step


def stages(m, guess, controls, lower, upper):
    """States and controls, from a guess with one row for each stage. The last stage has no control."""
    n, width = guess.shape
    z = m.unknowns(*(np.broadcast_to(a, guess.shape).ravel()[:-controls] for a in (guess, lower, upper)))
    x = [z[width * k : width * (k + 1) - controls] for k in range(n)]
    return x, [z[width * (k + 1) - controls : width * (k + 1)] for k in range(n - 1)]


def quadrotor_rates(x, u):
    qw, qx, qy, qz, wx, wy, wz = (x[i] for i in range(6, 13))
    lift = u[0] / (qw**2 + qx**2 + qy**2 + qz**2)
    return [
        *(x[i] for i in range(3, 6)),
        lift * 2 * (qx * qz + qw * qy),
        lift * 2 * (qy * qz - qw * qx),
        lift * (qw**2 - qx**2 - qy**2 + qz**2) - 9.81,
        -(qx * wx + qy * wy + qz * wz) / 2,
        (qw * wx + qy * wz - qz * wy) / 2,
        (qw * wy + qz * wx - qx * wz) / 2,
        (qw * wz + qx * wy - qy * wx) / 2,
        u[1] / 0.02 - wy * wz,
        u[2] / 0.02 + wx * wz,
        u[3] / 0.04,
    ]


def quadrotor(m, n=100):
    """The problem of examples/quadrotor.py."""
    h, goal, centre = 10 / n, np.array([8.0, 6, 3]), np.array([4.12, 2.84, 2.05])

    guess = np.zeros((n + 1, 17))
    guess[:, :3], guess[:, 6], guess[:, 13] = np.linspace([0, 0, 1], goal, n + 1), 1, 9.81
    x, u = stages(m, guess, 4, [-np.inf] * 13 + [2] + [-3e-4] * 3, [np.inf] * 13 + [15] + [3e-4] * 3)
    step, cost = m.function(runge_kutta(lambda x, u: m.stack(quadrotor_rates(x, u)), h), 13, 4), 0
    for k in range(n):
        cost += h * ((u[k][0] - 9.81) ** 2 + 1e4 * m.squares(u[k][1:]))
        m.equal(x[k + 1], step(x[k], u[k]))
        if k == 0:
            m.equal(x[0], guess[0, :13])
        else:
            m.at_least(m.squares(x[k][:3] - centre), 0.25)
    m.at_least(m.squares(x[n][:3] - centre), 0.25)
    return cost + 100 * m.squares(x[n][:3] - goal) + 10 * m.squares(x[n][3:6]) + 10 * m.squares(x[n][7:])


def cart_pole(m, n=100):
    """Swing a pole up in two seconds, with little force, on a short track."""
    h, cart, pole, length, gravity = 2 / n, 1.0, 0.3, 0.5, 9.81

    def rate(x, u):
        sin, cos, spin = m.sin(x[1]), m.cos(x[1]), x[3]
        push = (u[0] + pole * sin * (length * spin**2 + gravity * cos)) / (cart + pole * sin**2)
        return m.stack([x[2], spin, push, -(push * cos + gravity * sin) / length])

    guess = np.linspace(np.zeros(5), [1, np.pi, 0, 0, 0], n + 1)
    limits = np.array([1.1, np.inf, np.inf, np.inf, 12])
    x, u = stages(m, guess, 1, -limits, limits)
    step, cost = m.function(runge_kutta(rate, h), 4, 1), 0
    for k in range(n):
        cost += h * u[k][0] ** 2
        m.equal(x[k + 1], step(x[k], u[k]))
    m.equal(x[0], guess[0, :4])
    m.equal(x[n], guess[n, :4])
    return cost


def car(m, n=100):
    """Drive 30 m in ten seconds, from rest to rest, past three round obstacles. The car is a kinematic bicycle."""
    h, wheelbase, obstacles = 10 / n, 2.5, np.array([[8, 0.8], [15, -0.9], [22, 0.7]])

    def rate(x, u):
        heading, speed, steering = x[2], x[3], x[4]
        turn = speed * m.sin(steering) / m.cos(steering) / wheelbase
        return m.stack([speed * m.cos(heading), speed * m.sin(heading), turn, u[0], u[1]])

    guess, rest = np.linspace([0, 0, 0, 3, 0, 0, 0], [30, 0, 0, 3, 0, 0, 0], n + 1), np.zeros(5)
    limits = np.array([np.inf, 3, np.inf, 4, 0.5, 2, 0.6])
    x, u = stages(m, guess, 2, -limits, limits)
    step, cost = m.function(runge_kutta(rate, h), 5, 2), 0
    for k in range(n):
        cost += h * (u[k][0] ** 2 + 10 * u[k][1] ** 2)
        m.equal(x[k + 1], step(x[k], u[k]))
        for centre in obstacles:
            m.at_least(m.squares(x[k + 1][:2] - centre), 1.5**2)
    m.equal(x[0], rest)
    m.equal(x[n], np.array([30.0, 0, 0, 0, 0]))
    return cost


def rocket(m, n=200):
    """Goddard's rocket: climb as high as the fuel allows, against drag, in a time that is free. By trapezoids."""

    def rate(x):
        height, speed, mass, thrust = (x[i] for i in range(4))
        drag = 310 * speed**2 * m.exp(-500 * (height - 1))
        return m.stack([speed, (thrust - drag) / mass - 1 / height**2, -2 * thrust])

    t = np.linspace(0, 1, n + 1)
    guess = np.c_[np.ones(n + 1), t * (1 - t), 1 - 0.4 * t, np.full(n + 1, 1.75)]
    lower, upper = np.tile([1, 0, 0.6, 0], n + 1), np.tile([np.inf, np.inf, 1, 3.5], n + 1)
    z = m.unknowns(np.append(guess, 1), np.append(lower, 0), np.append(upper, np.inf))
    x, duration, rate = [z[4 * k : 4 * k + 4] for k in range(n + 1)], z[4 * n + 4], m.function(rate, 4)
    for k in range(n):
        m.equal(x[k + 1][:3], x[k][:3] + duration / n * (rate(x[k]) + rate(x[k + 1])) / 2)
    m.equal(x[0][:3], guess[0, :3])
    m.equal(x[n][2], 0.6)
    return -x[n][0]
