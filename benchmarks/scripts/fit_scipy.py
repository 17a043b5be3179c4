"""The fit of fit_caspar.py."""

import sys

import numpy as np
from scipy.optimize import curve_fit


def model(t, a, rate, omega, phase):
    return a * np.exp(-rate * t) * np.cos(omega * t + phase) + float(sys.argv[1])


t = np.linspace(0, 5, 200)
y = 2 * np.exp(-0.7 * t) * np.cos(3 * t + 0.4) + np.random.RandomState(0).normal(0, 0.02, len(t))
b, _ = curve_fit(model, t, y, [1.5, 0.5, 2.8, 0.2])
print(0.5 * np.sum((model(t, *b) - y) ** 2))
