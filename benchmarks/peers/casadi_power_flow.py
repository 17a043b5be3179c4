"""The model of examples/power_flow.py for CasADi with Ipopt."""

from time import perf_counter

import casadi as ca
import numpy as np
from scipy.sparse import csc_matrix


def power_flow(grid):
    """The first three arguments of `Peer.ipopt`. Its symbols are SX, which take longer to build and solve fastest."""
    began = perf_counter()
    n, near, far, own, mutual = len(grid.demand), grid.near, grid.far, grid.own, grid.mutual
    free = np.where(np.isin(np.arange(n), grid.reference), 0, np.inf)
    rating = (-grid.rating, grid.rating)
    limits = [(-free, free), grid.voltage_limits, grid.active_limits, grid.reactive_limits, rating, rating]
    unknowns = angle, voltage, pg, qg, p, q = [ca.SX.sym("x", len(low)) for low, _ in limits]

    def at_buses(values, index):
        return ca.mtimes(ca.DM(csc_matrix((np.ones(len(index)), (index, range(len(index)))), (n, len(index)))), values)

    square, product, turn = voltage[near] ** 2, voltage[near] * voltage[far], angle[near] - angle[far]
    cos, sin = product * ca.cos(turn), product * ca.sin(turn)
    equalities = ca.vertcat(
        square * own.real + cos * mutual.real + sin * mutual.imag - p,
        sin * mutual.real - square * own.imag - cos * mutual.imag - q,
        at_buses(p, near) - at_buses(pg, grid.site) + voltage**2 * grid.shunt.real + grid.demand.real,
        at_buses(q, near) - at_buses(qg, grid.site) - voltage**2 * grid.shunt.imag + grid.demand.imag,
    )
    zeros = np.zeros(equalities.numel())
    nlp = {
        "x": ca.vertcat(*unknowns),
        "f": ca.sum1(pg**2 * grid.price[0] + pg * grid.price[1] + grid.price[2]),
        "g": ca.vertcat(equalities, angle[grid.first] - angle[grid.second], p**2 + q**2),
    }
    lower, upper = np.concatenate(limits, axis=1)
    start = np.zeros(len(lower))
    start[n : 2 * n] = 1
    arguments = {
        "x0": start,
        "lbx": lower,
        "ubx": upper,
        "lbg": np.r_[zeros, grid.angle_limits[0], np.full(len(near), -np.inf)],
        "ubg": np.r_[zeros, grid.angle_limits[1], grid.rating**2],
    }
    return nlp, arguments, began
