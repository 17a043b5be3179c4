"""The dynamics of examples/arm.py, against Lagrange's equations from energies that only use its positions."""

import numpy as np

import caspar as cp
from examples import arm


def energies(q, v, h=1e-5):
    kinetic = potential = 0
    for k, (mass, centre) in enumerate(zip(arm.MASSES, arm.CENTRES)):
        points = np.array([[arm.position(q + s * h * v, k, centre + e) for e in np.eye(4, 3)] for s in (-1, 0, 1)])
        speeds, axes = (points[2] - points[0]) / (2 * h), points[1, :3] - points[1, 3]
        spin = np.einsum("ij,ij->i", np.roll(speeds[:3] - speeds[3], -1, 0), np.roll(axes, -2, 0))
        kinetic += (mass * speeds[3] @ speeds[3] + arm.MOMENTS[k] @ spin**2) / 2
        potential += mass * arm.GRAVITY @ points[1, 3]
    return kinetic, potential


def test_the_torques_power_is_the_change_of_energy():
    for q, v, u in np.random.default_rng(0).normal(size=(3, 3, 7)):
        a, h = arm.forward_dynamics(q, v, u), 1e-4
        before, after = (sum(energies(q + s * v + s * s / 2 * a, v + s * a)) for s in (-h, h))
        np.testing.assert_allclose((after - before) / (2 * h), u @ v, atol=1e-4)
        np.testing.assert_allclose(v @ arm.mass_matrix(q) @ v / 2, energies(q, v)[0], rtol=1e-7)


def test_symbols_give_what_numbers_give():
    point = np.random.default_rng(1).normal(size=(3, 7))
    symbols = [cp.Symbol(name, value=value) for name, value in zip("qvu", point)]
    np.testing.assert_allclose(cp.evaluate(arm.forward_dynamics(*symbols)), arm.forward_dynamics(*point))
