"""`Proximal` terms, against closed forms and SciPy."""

import pickle

import numpy as np
import pytest
from scipy.optimize import lsq_linear

import caspar as cp

RNG = np.random.default_rng(0)
A, B, POINTS = RNG.normal(size=(12, 5)), RNG.normal(size=12), RNG.normal(size=(4, 3))
CENTRE = np.array([3, 0.5, -2, 1.5])


def soft(v, step):
    return np.sign(v) * np.maximum(abs(v) - step, 0)


def l1(z):
    return cp.Sum(abs(z))


def onto_ball(v, step, radius=1.0):
    return v * cp.minimum(1, radius / cp.norm(v))


def ball(z):
    return cp.where(cp.norm(z) <= 1, 0, np.inf)


def nearest(term, **settings):
    x = cp.Symbol("x", 4)
    return cp.Problem(cp.least_squares(x - CENTRE) + term(x)).solve(target="numpy", **settings)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_weights_parameters_batches_and_saving(target, tmp_path):
    x, weight, ridge = cp.Symbol("x", 4), cp.Parameter("weight", value=0.5), cp.Parameter("ridge", value=1.0)
    net = cp.Proximal(lambda z: l1(z) + ridge * (z @ z) / 2, lambda v, step: soft(v, step) / (1 + step * ridge))
    solver = cp.Problem(cp.least_squares(x - CENTRE) + 2 * weight * net(x)).compile(target=target)
    solver.save(tmp_path / "net")
    for copy in (solver, cp.load(tmp_path / "net"), pickle.loads(pickle.dumps(solver))):
        result = copy.solve()
        assert result.success and result.method == "admm" and result.x[1] == 0
        np.testing.assert_allclose(result.x, soft(CENTRE, 1) / 2, atol=1e-6)
    assert result.cost == pytest.approx(cp.evaluate(cp.least_squares(x - CENTRE) + net(x), {x: result.x}))
    batch = solver.solve_batch(params={weight: [0.1, 1], ridge: [0, 2]})
    np.testing.assert_allclose(batch.x, [soft(CENTRE, 0.2), soft(CENTRE, 2) / 5], atol=1e-6)


def test_a_projection_beside_other_terms_and_of_a_smooth_argument():
    x = cp.Symbol("x", 5)
    box = cp.Proximal(lambda z: 0, lambda v, step: cp.clip(v, np.exp(-0.1), np.exp(0.2)))
    result = cp.Problem(cp.least_squares(A @ x - B) + box(cp.exp(x)) + abs(x[0] + 1)).solve(target="numpy")
    shifted = B - np.linalg.pinv(A)[0]  # in the box, the last term is linear
    assert result.success
    np.testing.assert_allclose(result.x, lsq_linear(A, shifted, (-0.1, 0.2), "bvls").x, atol=1e-5)


def test_an_indicator_holds_exactly():
    term = cp.Proximal(ball, onto_ball)
    result = nearest(term)
    assert result.success and result.cost == pytest.approx((np.linalg.norm(CENTRE) - 1) ** 2 / 2)
    assert cp.evaluate(term(result.x)) == 0


def test_under_vmap_with_data_for_each_row():
    x, radii = cp.Symbol("x", (4, 3)), np.array([0.1, 0.5, 9, 0.3])
    each = cp.vmap(lambda row, r: cp.Proximal(lambda z: 0, lambda v, step: onto_ball(v, step, r))(row))
    result = cp.Problem(cp.least_squares(x - POINTS) + cp.Sum(each(x, radii))).solve(target="numpy")
    assert result.success
    np.testing.assert_allclose(result[x], POINTS * np.minimum(1, radii / np.linalg.norm(POINTS, axis=1))[:, None], 1e-6)


def test_a_value_for_each_entry_or_row():
    weights, x = np.array([1, 2, 0, 0.1]), cp.Symbol("x", (4, 3))
    result = nearest(lambda x: weights @ cp.Proximal(abs, soft)(x))
    np.testing.assert_allclose(result.x, soft(CENTRE, weights), atol=1e-6)
    rows = cp.Proximal(lambda z: abs(z).sum(axis=1), soft)
    result = cp.Problem(cp.least_squares(x - POINTS) + weights @ rows(x)).solve(target="numpy")
    np.testing.assert_allclose(result[x], soft(POINTS, weights[:, None]), atol=1e-6)


def test_a_term_that_is_not_convex():
    count = cp.Proximal(lambda z: cp.Sum(z != 0), lambda v, step: cp.where(v**2 > 2 * step, v, 0))
    result = nearest(lambda x: 0.4 * count(x))
    assert result.success and result.x == pytest.approx([3, 0, -2, 1.5]) and result.cost == pytest.approx(1.325)


@pytest.mark.parametrize(
    ("value", "prox"),
    [
        (l1, lambda v, step: soft(v, 1.02 * step)),
        (l1, lambda v, step: soft(v, 4 * step)),
        (l1, lambda v, step: v),
        (l1, lambda v, step: 0 * v),
        (ball, lambda v, step: onto_ball(v, step, 1.1)),
        (ball, lambda v, step: onto_ball(v, step, 0.9)),
        (lambda z: 0, soft),
    ],
)
def test_a_prox_of_another_function_is_no_success(value, prox):
    result = nearest(cp.Proximal(value, prox))
    assert result.status == "stalled" and "does not belong" in result.message and "test_proximal.py" in result.message


def test_misuse_is_refused():
    x, term = cp.Symbol("x", 4), cp.Proximal(l1, soft)
    for method in ("lm", "lbfgs", "trust-region", "interior-point", "cobyla"):
        with pytest.raises(cp.ModelError, match=rf'Proximal term at .*test_proximal.py.*"{method}"'):
            nearest(term, method=method)
    for cost, constraints in [(-term(x), []), (term(x) ** 2, []), (abs(term(x) - 1), []), (x @ x, [term(x) <= 1])]:
        with pytest.raises(cp.ModelError, match="can only be added to a cost"):
            cp.Problem(cost, constraints).solve(target="numpy")
    with pytest.raises(cp.ModelError, match="read an unknown"):
        cp.Problem(cp.Proximal(lambda z: l1(z - x), soft)(x)).solve(target="numpy")
    with pytest.raises(cp.ModelError, match="shape of v"):
        cp.Proximal(l1, lambda v, step: v[:2])(x)
    weight = cp.Parameter("weight", value=1.0)
    result = nearest(lambda x: weight * term(x))
    for question in (lambda: result.sensitivity("x", weight), lambda: result.covariance("x")):
        with pytest.raises(cp.ModelError, match="Proximal"):
            question()
