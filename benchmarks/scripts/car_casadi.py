"""The problem of car_caspar.py, with one step as a mapped function, which builds quickest."""

import sys

import casadi as ca
import numpy as np

n, h, wheelbase, goal = 120, 0.05, 2.5 + float(sys.argv[1]), np.array([40, 3.5, 0, 8, 0])


def rate(x, u):
    return ca.vcat([x[3] * ca.cos(x[2]), x[3] * ca.sin(x[2]), x[3] * ca.tan(x[4]) / wheelbase, u[0], u[1]])


state, control = ca.SX.sym("state", 5), ca.SX.sym("control", 2)
k1 = rate(state, control)
k2 = rate(state + h / 2 * k1, control)
k3 = rate(state + h / 2 * k2, control)
step = ca.Function("step", [state, control], [state + h / 6 * (k1 + 2 * k2 + 2 * k3 + rate(state + h * k3, control))])

x, u = ca.MX.sym("x", 5, n + 1), ca.MX.sym("u", 2, n)
gaps = ca.vcat([ca.vec(x[:, 1:] - step.map(n)(x[:, :-1], u)), x[:, 0] - [0, 0, 0, 5, 0], x[:, n] - goal])
nlp = {"x": ca.veccat(x, u), "f": h * (ca.sumsqr(u[0, :]) + 10 * ca.sumsqr(u[1, :])), "g": gaps}
solver = ca.nlpsol("car", "ipopt", nlp, {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}})
start = np.r_[np.linspace([0, 0, 0, 5, 0], goal, n + 1).ravel(), np.zeros(2 * n)]
limits = np.r_[np.full(5 * (n + 1), np.inf), np.tile([2, 0.5], n)]
answer = solver(x0=start, lbx=-limits, ubx=limits, lbg=0, ubg=0)
assert solver.stats()["success"]
print(float(answer["f"]))
