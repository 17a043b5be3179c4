"""Calls in each of SciPy's styles give SciPy's answers."""

import math
import pickle
import warnings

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


METHODS = ["Nelder-Mead", "Powell", "CG", "BFGS", "Newton-CG", "L-BFGS-B", "TNC", "COBYLA", "COBYQA", "SLSQP"]
METHODS += ["trust-constr", "dogleg", "trust-ncg", "trust-exact", "trust-krylov", None]
START = [-1.2, 1.0]


def both(method, **arguments):
    """Caspar's result and SciPy's for Rosenbrock's function."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of derivatives that a method does not use
        derivatives = {"jac": optimize.rosen_der, "hess": optimize.rosen_hess}
        theirs = optimize.minimize(optimize.rosen, START, method=method, **derivatives, **arguments)
    return minimize(optimize.rosen, START, method=method, **arguments), theirs


def ending(result):
    return result.success, result.status, result.message


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.lowest
def test_each_methods_limit_and_fields(method):
    ours, theirs = both(method, options={"maxfun" if method == "TNC" else "maxiter": 4})
    assert ending(ours) == ending(theirs) and ours.keys() >= theirs.keys()
    for name in theirs.keys() & {"x", "jac", "grad", "hess", "hess_inv", "direc", "multipliers"}:
        assert np.shape(ours[name]) == np.shape(theirs[name])


@pytest.mark.parametrize("method", [method for method in METHODS if method != "TNC"])
def test_each_methods_callback(method):
    def stop(*, intermediate_result):
        assert intermediate_result.fun == pytest.approx(optimize.rosen(intermediate_result.x))
        raise StopIteration

    ours, theirs = both(method, callback=stop)
    assert ending(ours) == (False, theirs.status, theirs.message)


def test_only_trust_constr_heeds_what_a_callback_returns():
    def far_enough(x, state):
        np.testing.assert_allclose(state.grad, optimize.rosen_der(x))
        return state.nit == 3

    assert [(r.status, r.nit) for r in both("trust-constr", callback=far_enough)] == [(3, 3)] * 2
    assert all(r.success for r in both("BFGS", callback=lambda x: x.fill(0) or True))


@pytest.mark.lowest
def test_fields_have_true_values():
    def at_end(method, **options):
        result = pickle.loads(pickle.dumps(minimize(optimize.rosen, START, method=method, options=options)))
        return result, optimize.rosen_hess(result.x)

    result, hessian = at_end("BFGS", return_all=True, gtol=1e-9, maxiter=np.inf)
    np.testing.assert_allclose(
        [result.hess_inv @ hessian, at_end("L-BFGS-B")[0].hess_inv @ hessian], [np.eye(2)] * 2, atol=1e-4
    )
    np.testing.assert_array_equal(result.allvecs[:: result.nit], [START, result.x])
    assert abs(optimize.rosen_der(result.x)).max() <= 1e-9 and result.nit > at_end("BFGS", gtol=0.1)[0].nit
    result, hessian = at_end("Powell")
    assert abs(result.direc[0] @ hessian @ result.direc[1]) < 1e-9 and np.linalg.matrix_rank(result.direc) == 2
    vertices, values = at_end("Nelder-Mead", maxiter=3)[0].final_simplex
    np.testing.assert_allclose(values, optimize.rosen(vertices.T), rtol=1e-13)
    assert at_end("Nelder-Mead", initial_simplex=[[1, 1], [0, 0], [0, 1]], maxiter=0)[0].fun == 0
    result = at_end("COBYQA", f_target=1.0)[0]
    assert result.success and result.status == 1 and 1e-6 < result.fun <= 1


def test_evaluations_count_rejected_steps_and_are_limited():
    whole = minimize(optimize.rosen, START, method="lbfgs")
    assert whole.nfev == whole.njev > whole.nit + 1  # its line search backtracks
    short = minimize(optimize.rosen, START, method="L-BFGS-B", options={"maxfun": 12})
    assert short.status == 1 and 12 <= short.nfev < 20


@pytest.mark.filterwarnings("ignore:delta_grad")
def test_multipliers_in_scipys_order_and_signs():
    call = {
        "fun": lambda x: ((x - [3, -2, 1, 4, -5, 2]) ** 2).sum(),
        "x0": np.zeros(6),
        "bounds": [(None, None)] * 4 + [(-1, 9), (-9, 9)],
        "constraints": [
            optimize.NonlinearConstraint(lambda x: [x[0] + x[1] ** 2, x[2] + x[5]], [-9, 1], [2, 1]),
            {"type": "ineq", "fun": lambda x: x[1] + x[2] - 1},
            optimize.LinearConstraint(np.eye(6)[3], -7, 3),
        ],
    }
    with pytest.warns(optimize.OptimizeWarning, match="same element"):
        theirs = optimize.minimize(**call, method="SLSQP", tol=1e-13)
    np.testing.assert_allclose(minimize(**call).multipliers, theirs.multipliers, atol=1e-4)
    estimates = []
    ours = minimize(**call, method="trust-constr", callback=lambda x, state: estimates.append(state))
    theirs = optimize.minimize(**call, method="trust-constr", hess=lambda x: 2 * np.eye(6), tol=1e-10)
    assert ending(ours)[:2] == (True, 1) and ours.optimality < 1e-6 and ours.keys() >= theirs.keys()
    for name in ("v", "constr", "jac"):
        for found in (ours, estimates[-1]):
            np.testing.assert_allclose(np.concatenate(found[name]), np.concatenate(theirs[name]), atol=1e-3)


def test_an_option_acts_or_is_reported():
    for options, text in (({"maxitr": 3}, "Unknown solver options: maxitr"), ({"c1": 0.1}, "no effect in Caspar: c1")):
        with pytest.warns(optimize.OptimizeWarning, match=text) as caught:
            minimize(optimize.rosen, START, options=options)
        assert caught[0].filename == __file__
    with pytest.warns(optimize.OptimizeWarning, match="keep_feasible"):
        minimize(optimize.rosen, START, constraints=optimize.LinearConstraint([1, 1], keep_feasible=True))
    with pytest.raises(TypeError, match="maxitr"):
        minimize(optimize.rosen, START, method="trust-constr", options={"maxitr": 3})
    with pytest.raises(ValueError, match="upper bound is less"):
        minimize(optimize.rosen, START, bounds=[(1, 0)] * 2)


def test_large_fields_wait_until_they_are_read():
    scales = np.arange(1.0, 401)
    result = minimize(lambda x: scales @ np.cosh(x - 1), np.zeros(400))
    assert "hess_inv" in result and "hess_inv" not in dict(result) and not hasattr(result, "multipliers")
    np.testing.assert_allclose(result.hess_inv, np.diag(1 / scales), atol=1e-8)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).hess_inv, result.hess_inv)
