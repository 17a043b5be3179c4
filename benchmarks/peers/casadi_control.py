"""The controllers of benchmarks/control/machines.py in CasADi, converged at each sample from the shifted last plan."""

import warnings
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import casadi as ca
import numpy as np

from benchmarks.control.machines import Drone, Pole
from benchmarks.peers.casadi_solvers import Library, Peer
from benchmarks.peers.trajectory_models import quadrotor_rates, runge_kutta
from examples import quadrotor, racing

#: The barrier that a step starts from. Both are quicker with this than with 1e-4 or 1e-2.
BARRIER = 1e-6
warnings.filterwarnings("ignore", "\ncasadi: a numpy function", FutureWarning)


class Stages(NamedTuple):
    states: np.ndarray
    control: np.ndarray
    limits: tuple
    step: Callable
    #: Of a state and a control; of the last state and the measurement; and of the slacks.
    running: Callable
    final: Callable
    penalty: Callable
    slacks: int
    #: What must not be positive, from a state and its slacks.
    soft: Callable


def weighted(weights, x):
    return ca.dot(ca.DM(weights), x * x)


def price(slack):
    return ca.sum1(1000 * slack + 100 * slack**2)


def pole():
    return Stages(
        np.tile(Pole.start, (Pole.steps + 1, 1)),
        np.zeros(1),
        ([-20], [20]),
        runge_kutta(lambda x, u: Pole.rates(x, u, ca.vcat), Pole.step),
        lambda x, u: weighted(Pole.weights, x) + 0.01 * u**2,
        lambda x, _: 10 * weighted(Pole.weights, x),
        price,
        1,
        lambda x, slack: ca.vertcat(x[0], -x[0]) - 0.6 - slack,
    )


def car(n=40):
    """Its spline has no period, so it is laid over several laps."""
    knots = (racing.KNOTS[:-1] + racing.LENGTH * np.arange(-1, 3)[:, None]).ravel()
    curvature = ca.interpolant("curvature", "bspline", [knots], np.tile(racing.CURVATURES[:-1], 4))
    return Stages(
        racing.guess(n),
        np.zeros(2),
        (racing.LOWER, racing.UPPER),
        runge_kutta(lambda x, u: ca.vcat(racing.dynamics(x, u, curvature)), racing.STEP),
        lambda x, u: weighted(racing.WEIGHTS, x) + weighted(racing.EFFORTS, u),
        lambda x, now: weighted(racing.WEIGHTS, x) + 0.02 * (now[0] + racing.PACE * racing.STEP * n - x[0]) ** 2,
        lambda slack: 100 * ca.sum1(slack + slack**2),
        2,
        lambda x, slack: ca.vcat([side * ca.vcat(racing.usage(x)) - 1 - slack for side in (1, -1)]),
    )


def drone():
    return Stages(
        np.tile(quadrotor.START, (Drone.steps + 1, 1)),
        quadrotor.HOVER,
        (Drone.lower, Drone.upper),
        runge_kutta(lambda x, u: ca.vcat(quadrotor_rates(x, u)), Drone.step),
        lambda x, u: weighted(Drone.weights, x - Drone.goal) + weighted(Drone.efforts, u - quadrotor.HOVER),
        lambda x, _: 10 * weighted(Drone.weights, x - Drone.goal),
        price,
        1,
        lambda x, slack: Drone.radius**2 - ca.sumsqr(x[:3] - Drone.centre) - slack,
    )


class Controller:
    """Ipopt has the horizon written out, and the shifted multipliers. Fatrop takes none; its model is compiled.

    Only the solver's call is timed, and not the shift.
    """

    def __init__(self, machine, kind):
        own, m = (
            {"Cart-pole": pole, "Car": car, "Quadrotor": drone}[machine](),
            Library("SX" if kind == "Ipopt" else "MX"),
        )
        (n, nx), nu = (len(own.states) - 1, own.states.shape[1]), len(own.control)
        # A row for each stage: its state, control and slacks. The first has no slacks, and the last no control.
        self._used = np.ones((n + 1, nx + nu + own.slacks), bool)
        self._used[0, nx + nu :] = self._used[n, nx : nx + nu] = False
        start = np.c_[own.states, np.tile(own.control, (n + 1, 1)), np.zeros((n + 1, own.slacks))]
        lower, upper = np.r_[[-np.inf] * nx, own.limits[0], [0] * own.slacks], np.full(start.shape, np.inf)
        upper[:, nx : nx + nu] = own.limits[1]
        z = m.unknowns(*(np.broadcast_to(a, start.shape)[self._used] for a in (start, lower, upper)))
        columns = np.cumsum(self._used).reshape(start.shape) - 1
        x, u, slacks = ([z[row.tolist()] for row in part] for part in np.split(columns, [nx, nx + nu], axis=1))
        now, step, running = m.symbols.sym("now", nx), m.function(own.step, nx, nu), m.function(own.running, nx, nu)
        cost, soft = own.final(x[n], now), m.function(own.soft, nx, own.slacks)
        for k in range(n + 1):
            if k < n:
                cost += running(x[k], u[k])
                m.equal(x[k + 1], step(x[k], u[k]))
            if k:
                cost += own.penalty(slacks[k])
                m.at_least(0, soft(x[k], slacks[k]))
            else:
                m.equal(x[0], now)
        nlp = {"f": cost, "x": z, "g": ca.vcat(m.gaps), "p": now}
        arguments = m.arguments | {"lbg": np.zeros(len(m.upper)), "ubg": np.array(m.upper, float), "p": own.states[0]}
        warm = {"mu_init": BARRIER}
        if kind == "Ipopt":
            pushes = ("bound_push", "bound_frac", "slack_bound_push", "slack_bound_frac", "mult_bound_push")
            warm |= {"warm_start_init_point": "yes"} | {f"warm_start_{name}": 1e-9 for name in pushes}
            self._cold, self._warm = (Peer.ipopt(nlp, arguments, 0, **settings) for settings in ({}, warm))
        else:
            warm |= {"bound_push": 1e-6, "bound_frac": 1e-6}
            self._cold, self._warm = (Peer.fatrop(nlp, arguments, 0, "-O1 -march=native", **s) for s in ({}, warm))
        self._first, self._nx, self._soft = columns[0, nx : nx + nu], nx, soft.size1_out(0)
        self._warm.arguments = {name: ca.DM(value) for name, value in arguments.items()}
        self._with_multipliers = kind == "Ipopt"

    def begin(self):
        self._last = self._cold.solver(**self._cold.arguments)
        return self._last["x"].full()[self._first, 0]

    def step(self, state):
        given = {"x0": self._shifted(self._last["x"]), "p": state}
        if self._with_multipliers:
            y, nx, stage = self._last["lam_g"].full().ravel(), self._nx, self._nx + self._soft
            middle, last = y[2 * nx : -self._soft], y[-self._soft :]
            y = np.r_[middle[:nx], -y[:nx], middle[stage:], middle[-stage:][:nx], last, last]
            given |= {"lam_x0": self._shifted(self._last["lam_x"]), "lam_g0": y}
        arguments = self._warm.arguments | {name: ca.DM(value) for name, value in given.items()}
        began = perf_counter()
        self._last = self._warm.solver(**arguments)
        seconds = perf_counter() - began
        return self._last["x"].full()[self._first, 0], seconds

    def _shifted(self, flat):
        rows = np.zeros(self._used.shape)
        rows[self._used] = flat.full().ravel()
        rows[-1] = np.where(self._used[-1], rows[-1], rows[-2])
        return np.r_[rows[1:], rows[-1:]][self._used]
