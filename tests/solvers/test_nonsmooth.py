"""ADMM and COBYLA, against scikit-learn, closed forms and the interior-point method."""

import numpy as np
import pytest

import caspar as cp

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(60, 30)), RNG.normal(size=60)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_lasso_and_its_exact_zeros(target):
    lasso = pytest.importorskip("sklearn.linear_model").Lasso
    x, alpha, unit = cp.Symbol("x", 30), cp.Parameter("alpha"), cp.Parameter("unit", value=1.0)
    solver = cp.Problem(unit * (cp.Sum((A @ x - B) ** 2) / 120 + alpha * cp.Sum(abs(x)))).compile(target=target)
    alphas = [0.01, 0.1, 5]
    batch = solver.solve_batch(params={alpha: alphas})
    for value, member in zip(alphas, batch):
        theirs = lasso(value, fit_intercept=False, tol=1e-14).fit(A, B).coef_
        for result in (member, *(solver.solve(params={alpha: value, unit: scale}) for scale in (1e-9, 1, 1e6))):
            assert result.success and result.method == "admm" and ((result.x == 0) == (theirs == 0)).all()
            np.testing.assert_allclose(result.x, theirs, atol=1e-6)


def test_group_norms_have_their_closed_form(target):
    x, a = cp.Symbol("x", (5, 3)), A[:5, :3]
    result = cp.Problem(cp.least_squares(x - a) + cp.Sum(cp.norm(x, axis=1))).solve(target=target, method="admm")
    assert result.success
    np.testing.assert_allclose(
        result[x], a * np.maximum(1 - 1 / np.linalg.norm(a, axis=1, keepdims=True), 0), atol=1e-6
    )


@pytest.mark.parametrize("name", ["variation", "hinge", "deviations", "logistic"])
def test_penalties_agree_with_their_epigraphs(name):
    x = cp.Symbol("x", 30)
    smooth, inner, hinge = {
        "variation": (cp.Sum((x - B[:30].cumsum()) ** 2), 3 * cp.diff(x), False),
        "hinge": (x @ x, 1 - np.sign(B) * (A @ x), True),
        "deviations": (0, A[:, :5] @ x[:5] - B, False),
        "logistic": (cp.Sum(cp.log1p(cp.exp(np.sign(B) * (A @ x)))), 2 * x, False),
    }[name]
    ours = cp.Problem(smooth + cp.Sum(cp.maximum(inner, 0) if hinge else abs(inner))).solve(method="admm")
    t = cp.Symbol("t", inner.shape, lower=0)
    theirs = cp.Problem(smooth + t.sum(), [inner <= t, *([] if hinge else [-inner <= t])]).solve()
    assert ours.success and ours.cost == pytest.approx(theirs.cost, rel=1e-6)


@pytest.mark.parametrize("name", ["ball", "cone", "diamond", "simplex"])
def test_projections_and_their_multipliers(name):
    x = cp.Symbol("x", 30, lower=0 if name == "simplex" else None)
    condition = {"ball": cp.norm(x) <= 0.3, "cone": cp.norm(x[1:]) <= x[0], "diamond": cp.Sum(abs(x)) <= 1}.get(
        name, x.sum() == 1
    )
    problem = cp.Problem(cp.least_squares(A @ x - B), [condition])
    ours, theirs = problem.solve(method="admm"), problem.solve()
    assert ours.success and ours.multiplier(condition) == pytest.approx(theirs.multiplier(condition), rel=1e-5)
    np.testing.assert_allclose(ours.x, theirs.x, atol=1e-6)


def test_admm_claims_no_false_success():
    x = cp.Symbol("x", 2)
    np.testing.assert_allclose(
        abs(cp.Problem((x[0] ** 2 - 1) ** 2 + abs(x[1])).solve(method="admm").x), [1, 0], atol=1e-6
    )
    assert not cp.Problem(x @ x, [x @ x <= 1, x.sum() >= 3]).solve(method="admm", max_iter=2000).success
    np.testing.assert_allclose(
        cp.Problem(1e-12 * cp.Sum((x - [2, -1]) ** 2)).solve(method="admm").x, [2, -1], atol=1e-6
    )


def test_cobyla(target):
    x = cp.Symbol("x", 3, value=[0, 0, 7], lower=[0.8, -9, 0], fixed=[0, 0, 1])
    solver = cp.Problem(abs(x[0] - 0.2) - x[1], [x[0] ** 2 + x[1] ** 2 == 1]).compile(target=target, method="cobyla")
    result = solver.solve(tol=1e-6)
    assert result.success and result.history.cost[-1] == result.cost and result.violation <= 1e-6
    np.testing.assert_allclose(result.x, [0.8, 0.6, 7], atol=1e-5)
    assert solver.solve(max_iter=3).status == "max_iterations"
    assert solver.solve(callback=lambda step: step.nit == 2 and step[x][2] == 7).status == "cancelled"


def test_cobyla_on_a_manifold_in_a_batch_and_with_no_solution():
    turn, goal = cp.SO2.symbol("turn"), cp.Parameter("goal")
    solver = cp.Problem(cp.Sum((turn.log() - goal) ** 2)).compile(method="cobyla")
    np.testing.assert_allclose(solver.solve_batch(params={goal: [0.3, -1]}).x, [[0.3], [-1]], atol=1e-6)
    x = cp.Symbol("x", 2)
    assert cp.Problem(x @ x, [x @ x <= 1, x.sum() >= 3]).solve(method="cobyla").status == "infeasible"


@pytest.mark.parametrize("centre", [[0.0, 0], [0.0, 1]])
def test_a_kink_that_the_smooth_part_cancels_does_not_detain_admm(centre):
    x = cp.Symbol("x", 2)
    log_cosh = abs(x) + cp.log1p(cp.exp(-2 * abs(x)))
    result = cp.Problem(cp.least_squares(x - centre) + cp.Sum(log_cosh)).solve(
        method="admm", target="numpy", max_iter=60
    )
    assert result.success
    np.testing.assert_allclose(result[x] + np.tanh(result[x]), centre, atol=1e-6)
