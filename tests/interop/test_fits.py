"""`curve_fit` and `least_squares`, beside SciPy's."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import optimize, sparse

import caspar as cp
from caspar.scipy import Bounds, OptimizeWarning, curve_fit, fits, least_squares

TIGHT = {"ftol": 1e-14, "xtol": 1e-14}


def decay(x, a, b, c):
    return a * np.exp(-b * x) + c


def sample(rows=40, seed=0):
    x = np.linspace(0, 4, rows)
    return x, decay(x, 2.5, 1.3, 0.5) + np.random.default_rng(seed).normal(0, 0.05, rows)


X, Y = sample()
SIGMA = np.linspace(0.03, 0.1, 40)


@pytest.fixture
def interpreted(monkeypatch):
    """For tests of many models, which would each take a second to compile."""
    monkeypatch.setenv("CASPAR_TARGET", "numpy")
    monkeypatch.setattr(fits, "_fits", {})


def assert_like(ours, theirs):
    errors = np.sqrt(theirs[1].diagonal())
    assert np.allclose(ours[0], theirs[0], rtol=1e-5, atol=1e-8)
    assert np.allclose(ours[1] / errors / errors[:, None], theirs[1] / errors / errors[:, None], atol=1e-4)


def assert_fits(*arguments, **options):
    assert_like(curve_fit(*arguments, **options), optimize.curve_fit(*arguments, **TIGHT | options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"p0": [2, 1, 0], "jac": lambda x, a, b, c: np.c_[np.exp(-b * x), -a * x * np.exp(-b * x), x**0]},
        {"sigma": 0.1, "absolute_sigma": True},
        {"sigma": list(SIGMA), "maxfev": 1000},
        {"sigma": SIGMA, "absolute_sigma": True, "method": "dogbox", "x_scale": "jac"},
        {"bounds": (0, [3, 1, 0.5])},
        {"bounds": Bounds([-np.inf, 0, 0.6], [2, np.inf, 1])},
    ],
)
def test_arguments(options):
    assert_fits(decay, X, Y, **options)


def test_correlated_noise(interpreted):
    for width in (0.1, 0.3):
        assert_fits(decay, X, Y, sigma=np.outer(SIGMA, SIGMA) * np.exp(-abs(X - X[:, None]) / width))
    assert len(fits._fits) == 1


def own_loss(z):
    return np.stack([np.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2])


@pytest.mark.parametrize("loss", ["linear", "soft_l1", "huber", "cauchy", "arctan", own_loss])
def test_losses(interpreted, loss):
    y, options = Y + (np.arange(40) % 9 == 4), {"loss": loss, "f_scale": 0.2, "method": "trf"}
    assert_fits(decay, X, y, [2, 1, 0.5], **options)
    options |= {"args": (X,), "kwargs": {"y": y}, "bounds": (0, [9, 1.2, 9])}
    ours = least_squares(lambda p, x, y: decay(x, *p) - y, [2, 1, 0.5], **options)
    theirs = optimize.least_squares(lambda p, x, y: decay(x, *p) - y, [2, 1, 0.5], **options, **TIGHT, gtol=1e-14)
    assert ours.keys() == theirs.keys() and ours.success and ours.status == 1
    for name in ("x", "cost", "fun", "jac", "grad", "optimality", "active_mask"):
        assert np.allclose(ours[name], theirs[name], atol=2e-5), name


def test_full_output():
    *_, ours, message, code = curve_fit(decay, X, Y, sigma=SIGMA, full_output=True)
    theirs = optimize.curve_fit(decay, X, Y, sigma=SIGMA, full_output=True, **TIGHT)[2]
    assert ours.keys() == theirs.keys() and code in (1, 2, 3, 4) and message
    assert np.allclose(ours["fvec"], theirs["fvec"], atol=1e-5) and np.array_equal(ours["ipvt"], theirs["ipvt"])
    assert np.allclose(abs(np.triu(ours["fjac"].T[:3])), abs(np.triu(theirs["fjac"].T[:3])), rtol=1e-4)


def test_a_loop_keeps_its_solver_and_reads_all_anew(monkeypatch):
    state, shape = {"offset": 0.0}, np.zeros(3)

    def run(k):
        x, y = sample(30 + 7 * k, k)
        state["offset"], shape[1], rate = 0.01 * k, k, 1 + k / 10

        def model(x, a, b, gain=2.0 + k):
            return gain * a * np.exp(-b * rate * np.polyval(shape + np.array([0, 1, 0]), x)) + state["offset"]

        assert_fits(model, x, y, [1, 1])

    run(0)
    monkeypatch.setattr(fits, "Fit", None)
    for k in range(1, 6):
        run(k)


def test_a_change_of_formula_is_seen(interpreted):
    for function, power, picks in [(np.exp, 2, X), (np.exp, 3, X), (np.exp2, 2, X), (np.exp, 2, X / 2)]:
        assert_fits(lambda x, a, b: a * function(-b * picks) + (x / 9 + 0 * a) ** power, X, Y)  # noqa: B023
    for order in (np.arange(40), np.arange(40)[::-1], np.arange(40) // 2):
        assert_fits(lambda x, a, b: np.cumsum(a + b * x)[order], X, Y)  # noqa: B023


def reusing(x, a, b):
    t = x.copy()
    first = a * t
    t *= t
    return first + b * t


def accumulating(x, *p):
    y = np.zeros_like(x)
    for k, coefficient in enumerate(p):
        y += coefficient * np.cos(k * x)
    return y


GRID = np.meshgrid(np.arange(8.0), np.arange(5.0))


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (reusing, X),
        (accumulating, X),
        (lambda x, a, b: a * x[0] + b * x[1], (X, np.cos(X))),
        (lambda xy, a, b: (a * np.exp(-b * xy[1]) + 0.01 * xy[0]).ravel(), GRID),
        (lambda x, a, b: np.where(x < 1, a, b * x) + (x > 3) * a, X),
        (lambda x, *p: x["powers"] @ np.array(p), {"powers": np.vander(X, 2)}),
        (functools.partial(decay, c=0.5), list(X)),
    ],
)
def test_functions_and_predictors(interpreted, f, x):
    assert_fits(f, x, Y, [1, 1])


@pytest.mark.parametrize("wrap", [lambda z: z, lambda z: z[:]])
def test_complex_data(interpreted, wrap):
    def impedance(w, r, c):
        return wrap(r / (1 + 1j * w * r * c))

    z = impedance(X, 3, 0.5) + np.random.default_rng(2).normal(0, 0.05, 80).view(complex)
    expected = optimize.curve_fit(
        lambda *a: impedance(*a).view(float), X, z.view(float), [1, 1], SIGMA.repeat(2), **TIGHT
    )
    assert_like(curve_fit(impedance, X, z, sigma=SIGMA), expected)
    found = least_squares(lambda p: (impedance(X, *p) - z) / SIGMA, [1, 1])
    assert np.allclose(found.fun.view(complex), (impedance(X, *expected[0]) - z) / SIGMA, atol=1e-5)
    assert np.allclose(np.linalg.inv(found.jac.T @ found.jac) * 2 * found.cost / 78, expected[1], rtol=1e-4)


def test_missing_rows():
    pd = pytest.importorskip("pandas")
    gone = np.arange(40) % 7 == 3
    holes, expected = np.where(gone, np.nan, Y), optimize.curve_fit(decay, X[~gone], Y[~gone], sigma=SIGMA[~gone])
    table = pd.DataFrame({"x": X, "y": pd.array(holes, "Float64"), "s": SIGMA}, index=np.arange(40)[::-1])
    assert_like(curve_fit(decay, X, holes, sigma=SIGMA, nan_policy="omit"), expected)
    assert_like(curve_fit(decay, table.x, table.y, sigma=table.s, nan_policy="omit"), expected)
    assert_like(curve_fit(lambda t, *p: decay(t["x"], *p), table, holes, [1] * 3, SIGMA, nan_policy="omit"), expected)
    assert_like(curve_fit(decay, X, np.ma.masked_invalid(holes), sigma=SIGMA), expected)
    assert_like(curve_fit(decay, np.ma.array(X, mask=gone), Y + gone, sigma=SIGMA), expected)
    assert_like(curve_fit(decay, X, Y + gone, sigma=np.ma.array(SIGMA, mask=gone)), expected)
    masked = (table.x, np.ma.masked_invalid(holes), SIGMA)
    assert np.allclose(least_squares(lambda p, x, y, s: (decay(x, *p) - y) / s, [1] * 3, args=masked).x, expected[0])
    for options in ({}, {"nan_policy": "raise"}):
        with pytest.raises(ValueError, match=r"NaN|nan"):
            curve_fit(decay, X, holes, **options)


def test_stacked_data_sets(target, monkeypatch):
    monkeypatch.setenv("CASPAR_TARGET", target)
    monkeypatch.setattr(fits, "_fits", {})
    x, y = X * np.array([[1], [1.5], [0.7]]), np.array([sample(40, k)[1] for k in range(3)])
    for k, found in enumerate(zip(*curve_fit(decay, X, y))):
        assert_like(found, optimize.curve_fit(decay, X, y[k], **TIGHT))
    y[1, 5:9], y[2], sigma, p0 = np.nan, np.nan, SIGMA * np.array([[1], [2], [3]]), np.ones((3, 3))
    with pytest.warns(OptimizeWarning, match="not found for 1 of 3"):
        popt, pcov = curve_fit(decay, x, y, p0, sigma, True, nan_policy="omit")
    assert np.isnan(popt[2]).all()
    for k in range(2):
        assert_like((popt[k], pcov[k]), optimize.curve_fit(decay, x[k], y[k], p0[k], sigma[k], True, nan_policy="omit"))


def test_covariances_that_cannot_be_estimated(interpreted):
    for arguments in [(lambda x, a, b: (a + b) * x, X, Y), (lambda x, a, b: a * x + b, X[:2], Y[:2])]:
        with pytest.warns(OptimizeWarning, match="could not be estimated"):
            assert np.isposinf(curve_fit(*arguments)[1]).all()
    pcov = curve_fit(lambda x, a, b: (a + b) * x, X, Y, method="trf", absolute_sigma=True)[1]
    assert np.allclose(pcov, np.linalg.pinv(np.full((2, 2), X @ X)))


def test_units_do_not_matter(interpreted):
    popt, pcov = curve_fit(decay, X * 1e-9, Y * 1e120, [1e120, 1e9, 1e120])
    units = np.array([1e120, 1e9, 1e120])
    assert_like((popt / units, pcov / units / units[:, None]), optimize.curve_fit(decay, X, Y, **TIGHT))


def test_failures():
    with pytest.raises(RuntimeError, match="Optimal parameters not found: The maximum number"):
        curve_fit(decay, X, Y, maxfev=2)
    with pytest.raises(RuntimeError, match="Optimal parameters not found"):
        curve_fit(decay, X, Y * np.nan, check_finite=False)
    with pytest.raises(cp.ModelError, match="cannot be traced") as caught:
        curve_fit(lambda x, a: x if a > 0 else -x, X, Y)
    assert caught.value.file == __file__
    with pytest.warns(OptimizeWarning, match="no effect in Caspar: epsfcn") as warned:
        curve_fit(decay, X, Y, epsfcn=1e-8)
    assert warned[0].filename == __file__


@pytest.mark.parametrize(
    "options",
    [
        {"sigma": SIGMA[1:]},
        {"sigma": -np.eye(40)},
        {"bounds": (1, 0)},
        {"bounds": (0, [1, 2])},
        {"bounds": (2, 3), "p0": [1, 1, 1]},
        {"bounds": (0, 3), "method": "lm"},
        {"method": "newton"},
        {"method": "trf", "loss": "l2"},
        {"loss": "huber"},
        {"args": (1,)},
        {"nan_policy": "propagate"},
        {"ydata": []},
        {"ydata": Y[1:]},
        {"xdata": X[:2], "ydata": Y[:2]},
        {"f": lambda *p: 0},
    ],
)
def test_bad_arguments_raise_as_in_scipy(options):
    arguments = {"f": decay, "xdata": X, "ydata": Y} | options
    with pytest.raises((ValueError, TypeError)) as theirs, warnings.catch_warnings(action="ignore"):
        optimize.curve_fit(**arguments)
    with pytest.raises(theirs.type):
        curve_fit(**arguments)


def test_threads_share_a_solver():
    curve_fit(decay, X, Y)
    with ThreadPoolExecutor(4) as pool:
        for k, found in enumerate(pool.map(lambda k: curve_fit(decay, *sample(40, k)), range(40))):
            assert_like(found, optimize.curve_fit(decay, *sample(40, k), **TIGHT))


def rosenbrock(x):
    return np.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def test_least_squares_stops_as_scipy_does(interpreted):
    seen = []

    def watch(intermediate_result):
        seen.append(intermediate_result)
        if len(seen) == 3:
            raise StopIteration

    assert np.allclose(least_squares(rosenbrock, [2, 2], method="lm").x, 1)
    stopped = least_squares(rosenbrock, [2, 2], callback=watch)
    assert (stopped.status, stopped.success) == (-2, False) and np.allclose(seen[-1].fun, rosenbrock(stopped.x))
    short = least_squares(rosenbrock, [2, 2], max_nfev=3)
    assert (short.status, short.success, short.nfev) == (0, False, 3)
    assert np.allclose(least_squares(lambda x: x**2 - 4, 1).x, 2)
    with pytest.raises(ValueError, match="not finite in the initial point"), np.errstate(all="ignore"):
        least_squares(np.log, -1)


def test_a_sparse_jacobian():
    def broyden(x):
        return (3 - x) * x + 1 - np.concatenate([[0], x[:-1]]) - 2 * np.concatenate([x[1:], [0]])

    found = least_squares(broyden, -np.ones(5000))
    assert found.success and abs(broyden(found.x)).max() < 1e-9 and sparse.issparse(found.jac)
    assert np.allclose(found.jac.diagonal(), 3 - 2 * found.x)


@pytest.mark.parametrize("unit", [1e-12, 1e6])
def test_a_helper_that_updates_in_place(unit):
    def add(total, term):
        total += term

    def updated(x, a, b, c):
        add(total := a * np.exp(-b * x), c)
        return total

    def filled(x, a, b, c):
        add(total := np.zeros_like(x), a * np.exp(-b * x))
        return total + c

    (x, y), start = sample(), [unit, 1, 0 if unit > 1 else unit]
    expected = optimize.curve_fit(decay, x, y)[0] * [unit, 1, unit]
    assert np.allclose(curve_fit(updated, x, unit * y, start)[0], expected, rtol=1e-4, atol=0)
    with pytest.raises(cp.ModelError, match="cannot store"):
        curve_fit(filled, x, unit * y, start)


def test_an_array_of_floats_names_its_remedy():
    def equations(x, dtype):
        rows = np.zeros(2, dtype)
        rows[0], rows[1] = x[0] - 1, x[0] * x[1] - 3
        return rows

    with pytest.raises(cp.ModelError, match="dtype=object"):
        least_squares(equations, [2, 2], args=[float])
    assert np.allclose(least_squares(equations, [2, 2], args=[object]).x, [1, 3])


@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[:9]])
@pytest.mark.parametrize("factor", [1, 1 + 1j])
def test_an_update_too_small_to_see_is_not_lost(part, factor):
    def add(total, term):
        total += term

    def lost(x, a, b, c):
        add(part(total := factor * a * np.exp(-b * x) / np.exp(-b * x).max()), c)
        return total.real

    x, y = sample()
    with pytest.raises(cp.ModelError, match="in place"):
        curve_fit(lost, x, 1e9 * y, [1e9, 1, 0])
    with pytest.raises(cp.ModelError, match="in place"):
        cp.scipy.minimize(lambda p: np.sum((lost(x, *p) - 1e9 * y) ** 2), [1e9, 1, 0])


def test_updates_of_sums_and_of_data_are_not_lost():
    def summed(x, a, c):
        total = other = np.exp(a * np.outer(x, np.linspace(0, 1, 300))).sum(1)
        other += c
        return np.log(total)

    def filled(x, a, c):
        total = other = x.copy()
        other += c * x**2
        return a * total

    x, y = sample()
    with pytest.raises(cp.ModelError, match="in place"):
        curve_fit(summed, x, y, [0.1, 1e-12])
    with pytest.raises(cp.CasparError, match="cannot store"):
        curve_fit(filled, x, y, [1, 1e-12])


def test_updates_under_one_name_are_followed():
    def model(x, a, b, c):
        total = a * np.exp(-b * x)
        mean = total.mean()
        total -= mean
        total += c
        return total

    x, y = sample()
    expected = optimize.curve_fit(model, x, y)[0] * [1e9, 1, 1e9]
    assert np.allclose(curve_fit(model, x, 1e9 * y, [1e9, 1, 0])[0], expected, rtol=1e-4)


def test_poly1d_names_polyval():
    for coefficients in (cp.Symbol("p", 3), tuple(cp.Symbol("p", 3))):
        with pytest.raises(cp.CasparError, match="write polyval"):
            np.poly1d(coefficients)
