"""Kinks that have no exact rewrite are named, and the slacks of the others never show."""

import numpy as np
import pytest

import caspar as cp

x, rows = cp.Symbol("x", value=[1.0, 2, 3]), cp.Parameter("rows", (None, 3), value=np.eye(3))
BOWL, POINTS = cp.least_squares(x - [0.3, 2, 0.1]), np.eye(3)


def kinks(*problem):
    return [found for found in cp.Problem(*problem).check() if found.kind == "kink"]


NAMED = {
    "equality": (BOWL, [cp.Sum(abs(x)) == 1]),
    "not monotone": (BOWL + cp.sin(abs(x[0])),),
    "levels off": (BOWL + cp.Sum(cp.minimum(abs(x), 1)),),
    "both signs": (BOWL + cp.Sum([1, -1, 1] * abs(x)),),
    "count of rows": (BOWL + cp.Sum(abs(rows @ x)),),
    "residual": (cp.least_squares(cp.maximum(x, 0) - [1, -1, 2]),),
}
HARMLESS = {
    "rewritten": (cp.Sum(abs(x - 1)) + cp.maximum(x, abs(x - 2)).max(), [cp.norm(x) <= 3, x.min() >= -1]),
    "concave": (BOWL - cp.Sum(abs(x)) + x.min() + cp.Sum(cp.minimum(x, 1)), [cp.norm(x) >= 1]),
    "Huber": (cp.least_squares(x - 1, cp.Huber(1.0)) + cp.Sum(cp.where(abs(x) < 1, x**2 / 2, abs(x) - 0.5)),),
    "distances": (cp.least_squares(cp.norm(x - POINTS, axis=1) - 1) + 1 / cp.norm(x), [cp.norm(x) == 2]),
    "squares": (cp.Sum(abs(x) ** 1.5) + cp.least_squares(2 * cp.maximum(abs(x) - 1, 0)) + cp.logsumexp(x),),
    "Huber by hand": (cp.Sum(cp.minimum(abs(x), 1) * (abs(x) - cp.minimum(abs(x), 1) / 2)),),
    "softplus": (BOWL + cp.Sum(cp.maximum(x, 0) + cp.log1p(cp.exp(-abs(x)))),),
    "a smooth table": (cp.Sum(cp.interpolate([5.0, 2, 3, 7], x, method="cubic")),),
    "drag": (BOWL, [x[0] == -0.3 * x[1] * abs(x[1])]),
    "data": (cp.least_squares(cp.maximum(rows, 0) @ x - 1),),
}


@pytest.mark.parametrize("why", NAMED)
def test_check_names_the_kink_its_line_and_the_cause(why):
    (found,) = kinks(*NAMED[why])
    assert why in found.message and found.message.startswith(("abs(", "maximum(")) and __file__ in found.location


@pytest.mark.parametrize("name", HARMLESS)
def test_what_cannot_hold_a_minimum_is_not_named(name):
    assert not kinks(*HARMLESS[name])


def test_a_solve_that_fails_names_the_kink():
    problem = cp.Problem(BOWL + cp.Sum(abs(x - 0.2)))
    message = problem.solve(method="trust-region", target="numpy", max_iter=5).message
    assert "abs(x - 0.2)" in message and __file__ in message and 'method="interior-point"' in message
    for method in ("admm", "interior-point"):
        assert "kink" not in problem.solve(method=method, target="numpy", max_iter=1).message
    assert "abs(x) can hold" in cp.Problem(*NAMED["equality"]).solve(target="numpy", max_iter=2).message


def test_slacks_do_not_show():
    own, p, seen = cp.Symbol("slack", 2), cp.Parameter("p", value=[3.0, -1]), []
    limit = abs(own).max() <= 2
    solver = cp.Problem(cp.Sum(abs(own - p)), [limit]).compile()
    result = solver.solve(callback=lambda step: seen.append((step.x.shape, step["slack"].shape)))
    batch = solver.solve_batch(params={p: [[3, -1], [0, 5]]})
    assert set(seen) == {((2,), (2,))}
    np.testing.assert_allclose([result["slack"], *batch.x], [[2, -1], [2, -1], [0, 2]], atol=1e-6)
    np.testing.assert_allclose([result.multiplier(limit), *batch.multiplier(limit)], 1, atol=1e-6)
    assert solver.explain().sparsity["columns"] == 2
    assert "slack" not in cp.Problem(cp.Sum(abs(x - 1))).compile().explain()
