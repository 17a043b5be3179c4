"""Calls in each of SciPy's styles give SciPy's answers."""

import math

import numpy as np
import pytest
from scipy import optimize, sparse

import caspar as cp
from caspar.scipy import minimize


def bowl(x, centre=(1, 2.5)):
    return np.sum((np.asarray(x) - centre) ** 2) + np.exp(np.array([x[0], -x[1]]) / 5).sum()


CALLS = {
    "rosen": {"fun": optimize.rosen, "x0": [1.3, 0.7, 0.8, 1.9], "jac": optimize.rosen_der, "method": "BFGS"},
    "args": {"args": (np.array([3.0, -1]),)},
    "pairs": {"bounds": [(None, 0.5), (3, None)], "method": "L-BFGS-B"},
    "Bounds": {"bounds": optimize.Bounds(0, [0.5, np.inf])},
    "jac=True": {"fun": lambda x: (x @ x + x[0], 2 * x + [1, 0]), "jac": True},
    "dicts": {
        "constraints": [
            {"type": "ineq", "fun": lambda x, a: np.array([x[0] - a * x[1] + 2, 9 - x[0]]), "args": (2,)},
            {"type": "eq", "fun": lambda x: x[0] ** 2 + x[1] - 3},
        ]
    },
    "Linear": {"constraints": optimize.LinearConstraint([[1, 2], [2, 1], [1, -1]], [-np.inf, 1, -9], [1, 1, 9])},
    "sparse": {"constraints": [optimize.LinearConstraint(sparse.csr_array([[1.0, 1]]), ub=1)]},
    "Nonlinear": {
        "constraints": optimize.NonlinearConstraint(lambda x: [x[0] ** 2 + x[1], np.sin(x[0])], -5, [1, 0.1])
    },
    "kink": {"fun": lambda x: np.abs(x - [1, 2]).max() + x @ x / 100, "method": "Nelder-Mead"},
}


@pytest.mark.parametrize("style", CALLS)
def test_each_style(style):
    call = {"fun": bowl, "x0": [2.0, 0.0]} | CALLS[style]
    ours, theirs = minimize(**call), optimize.minimize(**call, tol=1e-10)
    assert ours.success and isinstance(ours, optimize.OptimizeResult) and ours.status == 0
    np.testing.assert_allclose([*ours.x, ours.fun], [*theirs.x, theirs.fun], atol=1e-4)


def test_callbacks_and_limits():
    def stop(intermediate_result):
        if intermediate_result.fun < 1:
            raise StopIteration

    seen = []
    assert minimize(optimize.rosen, [-1.2, 1], callback=stop).status == 99
    assert not minimize(optimize.rosen, [-1.2, 1], callback=seen.append, options={"maxiter": 3}).success
    assert len(seen) == 3


def branching(x):
    y = x[0] ** 2
    return y if y > 1 else 2 * y


def with_math(x):
    y = x[0] ** 2
    return math.sin(y)


@pytest.mark.parametrize(("function", "advice"), [(branching, "caspar.where"), (with_math, "caspar.sin")])
def test_what_cannot_be_traced_names_its_line(function, advice):
    with pytest.raises(cp.ModelError, match=advice) as error:
        minimize(function, [1.0])
    assert (error.value.file, error.value.line) == (__file__, function.__code__.co_firstlineno + 2)
