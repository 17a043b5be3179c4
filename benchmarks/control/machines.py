"""Three machines to control: for each the controller's problem, and the real thing with its disturbances."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import caspar as cp
from benchmarks.peers.trajectory_models import runge_kutta
from examples import quadrotor, racing


class Machine(NamedTuple):
    #: It returns the problem, the states and the controls. The measurement is the parameter `now`.
    model: Callable
    start: np.ndarray
    #: From (state, control, sample, random numbers) to the next state and the sample's cost.
    plant: Callable
    samples: int


class Pole:
    """It is swung up on a short track, and knocked twice."""

    steps, step, start, weights = 40, 0.05, np.array([0, np.pi, 0, 0]), np.array([10, 10, 0.1, 0.1])

    @staticmethod
    def rates(x, u, stack=np.stack):
        sin, cos = np.sin(x[1]), np.cos(x[1])
        push = (u[0] + 0.3 * sin * (9.81 * cos - 0.6 * x[3] ** 2)) / (1 + 0.3 * sin * sin)
        return stack([x[2], x[3], push, (push * cos + 9.81 * sin) / 0.6])

    @classmethod
    def model(cls):
        n, now = cls.steps, cp.Parameter("now", value=cls.start)
        x, u = cp.Symbol("x", value=np.tile(cls.start, (n + 1, 1))), cp.Symbol("u", (n, 1), lower=-20, upper=20)
        slack = cp.Symbol("slack", n, lower=0)
        cost = cp.Sum(cls.weights * x[:-1] ** 2) + 10 * cp.Sum(cls.weights * x[-1] ** 2) + 0.01 * cp.Sum(u**2)
        track = [x[1:, 0] <= 0.6 + slack, x[1:, 0] >= -0.6 - slack]
        rows = [x[0] == now, cp.FiniteDifference(cls.rates, x, u, cls.step), *track]
        return cp.Problem(cost + cp.Sum(1000 * slack + 100 * slack**2), rows), x, u

    @classmethod
    def plant(cls, x, u, sample, rng):
        then = runge_kutta(cls.rates, cls.step)(x, u) + rng.normal(0, 0.003, 4) + [0, 0, 0, 2 * (sample in (80, 140))]
        return then, cls.weights @ x**2 + 0.01 * u[0] ** 2 + 1000 * max(abs(x[0]) - 0.6, 0)


class Drone:
    """It flies around a sphere to a goal in gusts, and is knocked once."""

    steps, step, centre, radius = 30, 0.05, np.array([2.1, 1.3, 1.5]), 0.6
    goal, weights = np.r_[4, 3, 2, quadrotor.START[3:]], np.repeat([2, 1, 0, 5, 0.1], [3, 3, 1, 3, 3])
    efforts, lower, upper = np.array([0.1, 10, 10, 10]), np.array([2, -0.2, -0.2, -0.1]), np.array([15, 0.2, 0.2, 0.1])

    @classmethod
    def model(cls):
        n, now = cls.steps, cp.Parameter("now", value=quadrotor.START)
        x, slack = cp.Symbol("x", value=np.tile(quadrotor.START, (n + 1, 1))), cp.Symbol("slack", n, lower=0)
        u = cp.Symbol("u", value=np.tile(quadrotor.HOVER, (n, 1)), lower=cls.lower, upper=cls.upper)
        errors = cls.weights * (x - cls.goal) ** 2
        cost = errors[:-1].sum() + 10 * errors[-1].sum() + cp.Sum(cls.efforts * (u - quadrotor.HOVER) ** 2)
        clear = cls.radius**2 - cp.Sum((x[1:, :3] - cls.centre) ** 2, axis=1) <= slack
        rows = [x[0] == now, cp.FiniteDifference(quadrotor.dynamics, x, u, cls.step), clear]
        return cp.Problem(cost + cp.Sum(1000 * slack + 100 * slack**2), rows), x, u

    @classmethod
    def plant(cls, x, u, sample, rng):
        then = quadrotor.step(x, u, cls.step) + rng.normal(0, np.repeat([0, 0.02, 0, 0.05], [3, 3, 4, 3]))
        then[[3, 11]] += np.array([1.5, 3]) * (sample == 70)
        inside = max(cls.radius**2 - np.sum((x[:3] - cls.centre) ** 2), 0)
        return then, cls.weights @ (x - cls.goal) ** 2 + cls.efforts @ (u - quadrotor.HOVER) ** 2 + 1000 * inside


def car(x, u, sample, rng):
    """Each metre that it falls behind costs what it does in the controller's plan of 40 steps."""
    then = racing.plant(x, u, rng)
    behind, slack = racing.PACE * racing.STEP - (then[0] - x[0]), np.maximum(np.abs(racing.usage(x)) - 1, 0)
    return then, 0.02 * 40 * behind**2 + racing.WEIGHTS @ x**2 + racing.EFFORTS @ u**2 + 100 * slack.sum()


MACHINES = {
    "Cart-pole": Machine(Pole.model, Pole.start, Pole.plant, 200),
    "Car": Machine(racing.model, racing.START, car, 200),
    "Quadrotor": Machine(Drone.model, quadrotor.START, Drone.plant, 120),
}
