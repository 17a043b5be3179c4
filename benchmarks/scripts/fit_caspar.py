"""A damped oscillation. The argument is a number in the model, so another one is an edit."""

import sys

import numpy as np

import caspar as cp

t = np.linspace(0, 5, 200)
y = 2 * np.exp(-0.7 * t) * np.cos(3 * t + 0.4) + np.random.RandomState(0).normal(0, 0.02, len(t))
b = cp.Symbol("b", value=[1.5, 0.5, 2.8, 0.2])
model = b[0] * np.exp(-b[1] * t) * np.cos(b[2] * t + b[3]) + float(sys.argv[1])
result = cp.Problem(cp.least_squares(model - y)).solve()
assert result.success
print(result.cost)
