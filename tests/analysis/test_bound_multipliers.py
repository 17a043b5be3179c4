"""The multipliers of a symbol's bounds are the slopes of the best cost by those bounds."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import caspar as cp
from caspar.solvers.choose import METHODS


@pytest.mark.parametrize(("method", "sign"), [*((name, 1) for name in METHODS), ("lm", -1), ("admm", -1)])
def test_every_method_gives_them(method, sign):
    x = cp.Symbol("x", value=np.full((2, 2), 0.25), lower=0, upper=[1, np.inf], fixed=[[False, False], [False, True]])
    y, z = cp.Symbol("y"), cp.Symbol("z")
    cost = cp.Sum((x - [[3, -1], [0.5, 9]]) ** 2) + (y - 5) ** 2 + (z - 1) ** 2
    result = cp.Problem(sign * cost, [cap := y <= 2], maximize=sign < 0).solve(method=method, target="numpy")
    assert_allclose(sign * result.multiplier(x), [[4, -2], [0, 0]], atol=1e-4)
    found = [result.multiplier(key) for key in (x[0, 1], "y", cap, z)]
    assert_allclose(sign * np.array(found), [-2, 6, 6, 0], atol=1e-4)


def test_at_a_kink_they_count_the_subgradient_that_holds_there():
    """x follows y, so the best cost is (y - 2)² + (y - 3)²."""
    x, y = cp.Symbol("x"), cp.Symbol("y", upper=1)
    result = cp.Problem(10 * abs(x - y) + (x - 2) ** 2 + (y - 3) ** 2).solve(target="numpy", method="admm")
    assert result.multiplier(y) == pytest.approx(6, rel=1e-4)


def test_at_the_apex_of_a_cone():
    """x follows y again: the cone's multiplier alone does not say with what force."""
    x, y, t = cp.Symbol("x", (2,)), cp.Symbol("y", (2,), upper=1), cp.Symbol("t")
    cost = 10 * t + cp.Sum((x - 2) ** 2) + cp.Sum((y - [3, 4]) ** 2)
    result = cp.Problem(cost, [cp.norm(x - y) <= t]).solve(target="numpy")
    assert_allclose(result.multiplier(y), [6, 8], rtol=1e-5)
    assert_allclose(pickle.loads(pickle.dumps(result)).multiplier("y"), [6, 8], rtol=1e-5)


def test_a_batch_has_a_row_for_each_member():
    limit = cp.Parameter("limit", value=1.0)
    x = cp.Symbol("x", (2,), upper=limit)
    solver = cp.Problem(cp.least_squares(x - [3, 0])).compile(target="numpy")
    result = solver.solve_batch(params={limit: np.array([1.0, -1, 5])})
    assert_allclose(result.multiplier(x), [[2, 0], [4, 1], [0, 0]], atol=1e-6)
    for key in (limit, 2 * x, cp.Symbol("other")):
        with pytest.raises(cp.ModelError, match="nor an unknown"):
            result.member(0).multiplier(key)
