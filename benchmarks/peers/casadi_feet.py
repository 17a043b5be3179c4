"""The foot-force problem for CasADi and Ipopt, with squared cones, since Ipopt fails on norms at zero force."""

import casadi as ca
import numpy as np

from benchmarks.peers.casadi_solvers import TOLERANCE
from examples.foot_forces import EFFORT, FRICTION, GRASP, MOST

#: Ipopt's settings for a start at an earlier solution and its multipliers.
WARM = {"warm_start_init_point": "yes", "mu_init": 1e-6} | {
    f"warm_start_{what}_push": 1e-9 for what in ("bound", "slack_bound", "mult_bound")
}


def controller(contact, warm):
    """A function from a wrench and the previous answer, if any, to the next answer."""
    forces, wrench = ca.SX.sym("forces", 12), ca.SX.sym("wrench", 6)
    cost = ca.sumsqr(GRASP @ forces - wrench) + EFFORT * ca.sumsqr(forces)
    cones = forces[0::3] ** 2 + forces[1::3] ** 2 - (FRICTION * forces[2::3]) ** 2
    settings = {"tol": TOLERANCE, "print_level": 0, "sb": "yes"} | (WARM if warm else {})
    nlp = {"x": forces, "p": wrench, "f": cost, "g": cones}
    solver = ca.nlpsol("peer", "ipopt", nlp, {"print_time": False, "ipopt": settings})
    upper = np.where(contact[:, None], [np.inf, np.inf, MOST], 0)
    lower = np.where(contact[:, None], [-np.inf, -np.inf, 0], 0)
    limits = {"lbx": ca.DM(lower.ravel()), "ubx": ca.DM(upper.ravel()), "ubg": ca.DM(np.where(contact, 0, np.inf))}

    def solve(wrench, last):
        if last is None:
            return solver(p=wrench, x0=np.outer(contact, [0, 0, 50]).ravel(), **limits)
        return solver(p=wrench, x0=last["x"], lam_x0=last["lam_x"], lam_g0=last["lam_g"], **limits)

    return solve
