"""The special functions against SciPy's values and mpmath's derivatives, and in models."""

import pickle
import subprocess
import sys

import mpmath as mp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from scipy import special

import caspar as cp
from caspar.ir.scalar import intervals, walk
from caspar.ir.scalar.node import leaf, make

EXACT = {
    "erfc": mp.erfc,
    "erfcx": lambda x: mp.exp(x * x) * mp.erfc(x),
    "ndtr": mp.ncdf,
    "log_ndtr": lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)),
    "logit": lambda p: mp.log(p / (1 - p)),
    "gamma": mp.gamma,
    "gammaln": lambda x: mp.log(abs(mp.gamma(x))),
    "digamma": mp.digamma,
    "j0": mp.j0,
    "j1": mp.j1,
    "i0": lambda x: mp.besseli(0, x),
    "i1": lambda x: mp.besseli(1, x),
    "i0e": lambda x: mp.besseli(0, x) * mp.exp(-abs(x)),
    "i1e": lambda x: mp.besseli(1, x) * mp.exp(-abs(x)),
}


def spread(rng, least, most, n):
    return 10 ** rng.uniform(least, most, n) * rng.choice([-1, 1], n)


def assert_close(got, expected, where=True, rtol=1e-13, name=""):
    where = np.broadcast_to(where, expected.shape)
    np.testing.assert_allclose(got[where], expected[where], rtol=rtol, atol=1e-300, err_msg=name)


def away_from_zeros(name, x, y):
    """Just above a negative pole, SciPy's digamma is the less accurate: the test of the derivatives covers that.
    So are j0 and j1 of some releases at large x, where mpmath is the judge."""
    if name in ("j0", "j1"):
        return (abs(x) < 1) | ((abs(y) * np.sqrt(abs(x)) > 0.05) & (abs(x) < 32))
    if name == "digamma":
        reflected = np.log(np.e + np.maximum(-x, 0))  # the size of the two terms that cancel at a negative zero
        return (abs(y) > 0.2 * reflected) & ((x > 0) | (abs(x - x.round()) > 0.01))
    return abs(y) > 0.05 if name == "gammaln" else True


def test_values_are_scipys(target):
    rng, x = np.random.default_rng(0), cp.Parameter("x", (None,))
    points = [*(rng.uniform(-end, end, 4000) for end in (1, 12, 40, 180, 720)), np.arange(-20, 20, 0.25), [np.nan]]
    points = np.concatenate([*points, spread(rng, -9, 9, 4000), spread(rng, -300, 300, 4000)])
    names = [*EXACT, "log_expit"]
    values = cp.function(x, [getattr(special, name)(x) for name in names], target=target)(points)
    for name, got in zip(names, values):
        expected = getattr(special, name)(points)
        assert_close(got, expected, away_from_zeros(name, points, expected), name=name)
    far = np.flatnonzero((abs(points) >= 32) & (abs(points) < 1e9))[::40]
    for name in ("j0", "j1"):
        with mp.workdps(30):
            expected = np.array([float(EXACT[name](point)) for point in points[far]])
        assert_close(values[names.index(name)][far], expected, abs(expected) * abs(points[far]) ** 0.5 > 0.05)


def test_faddeeva_and_voigt_are_scipys(target):
    rng, n = np.random.default_rng(1), 6000
    x = np.r_[rng.uniform(-9, 9, n), rng.uniform(-30, 30, n), spread(rng, -8, 3, n), spread(rng, -100, 100, n), 0, 0]
    y = np.r_[rng.uniform(0, 9, n), abs(spread(rng, -30, 3, 2 * n)), abs(spread(rng, -100, 100, n)), 0, 0]
    y *= rng.random(y.size) < 0.9
    sigma = np.r_[abs(spread(rng, -1, 1, 4 * n)) * (rng.random(4 * n) < 0.9), 0, 1]
    a, b, s = (cp.Parameter(name, (None,)) for name in "abs")
    w = special.wofz(a + 1j * b)
    outputs = [w.real, w.imag, special.voigt_profile(a, s, b), special.dawsn(a)]
    f = cp.function([a, b, s], outputs, target=target)
    real, imaginary, voigt, dawson = f(x, y, sigma)
    w = special.wofz(x + 1j * y)
    assert_close(real, w.real)
    assert_close(real + 1j * imaginary, w)
    assert_close(imaginary, w.imag, rtol=1e-12)  # SciPy's own error, near the imaginary axis
    assert_close(voigt, special.voigt_profile(x, sigma, y))
    assert_close(dawson, special.dawsn(x))
    real, imaginary, *_ = f(x, -np.minimum(y, 20), sigma)
    w = special.wofz(x - 1j * np.minimum(y, 20))
    assert_close(real + 1j * imaginary, w, abs(w) * np.hypot(x, y) > 0.3)


def test_single_precision(target):
    x, points = cp.Parameter("x", (None,)), np.linspace(0.1, 6.9, 37, dtype=np.float32)

    def formulas(x):
        return [special.log_ndtr(-x), special.gamma(x), special.voigt_profile(x, 0.7, x / 8), special.xlogy(x, 1 + x)]

    got = cp.function(x, formulas(x), target=target, dtype="float32")(points)
    np.testing.assert_allclose(got, formulas(points.astype(float)), rtol=1e-5)


POINTS = {
    "erfc": [-5, 0, 0.3, 25],
    "erfcx": [-20, -1, 0, 1e-9, 3, 30, 1e7],
    "ndtr": [-30, 0, 2, 8],
    "log_ndtr": [-1e7, -50, -3, 0, 1e-9, 4, 30],
    "logit": [1e-9, 0.4, 0.99],
    "gamma": [-7.3, 1e-6, 1, 9.99, 150],
    "gammaln": [-7.3, 1e-9, 1, 2, 1e9],
    "digamma": [-11.99995, -0.3, 1e-9, 2.5, 10, 1e9],
    "j0": [-7.999, 0, 1e-9, 3, 8, 60],
    "j1": [-8, 0, 1e-9, 1e-3, 7.999, 60],
    "i0": [-8, 0, 1e-9, 7.9, 600],
    "i1": [-8, 0, 1e-9, 1e-3, 7.9, 600],
    "i0e": [-3, 1e-9, 8, 1e6],
    "i1e": [-3, 1e-9, 8, 1e6],
}


@pytest.mark.parametrize("name", EXACT)
def test_derivatives_keep_their_digits_in_the_tails_and_at_zero(name):
    x, points = cp.Symbol("x", len(POINTS[name])), POINTS[name]
    e = getattr(special, name)(x)
    for order, rtol in enumerate([1e-13, 3e-13, 1e-11, 1e-9]):
        with mp.workdps(80):
            exact = [float(mp.diff(EXACT[name], mp.mpf(at), order, h=mp.mpf(10) ** -18)) for at in points]
        floor = 1e-15 * (np.array(points) == 0) + 1e-300
        assert (abs(cp.evaluate(e, {x: points}) - exact) <= rtol * np.abs(exact) + floor).all(), order
        e = e.sum().grad(x)


def exact_voigt(x, sigma, gamma):
    z = mp.mpc(x, gamma) / (sigma * mp.sqrt(2))
    return (mp.exp(-z * z) * mp.erfc(-1j * z)).real / (sigma * mp.sqrt(2 * mp.pi))


def test_the_voigt_profiles_gradient_and_hessian(target):
    p = cp.Symbol("p", 3)
    e = special.voigt_profile(*p)
    f = cp.function(p, [e.grad(p), e.hessian(p)], target=target)
    unit = np.eye(3, dtype=int)
    for point in ([0.3, 1, 0.5], [6, 1, 1e-3], [11, 1, 0], [1e5, 2, 3], [1, 1e-7, 2], [2e-9, 3e-9, 1e-9]):
        with mp.workdps(100):
            gradient = [float(mp.diff(exact_voigt, point, a.tolist(), h=mp.mpf(10) ** -25)) for a in unit]
            hessian = [[float(mp.diff(exact_voigt, point, (a + b).tolist(), h=1e-20)) for a in unit] for b in unit]
        got = f(point)
        np.testing.assert_allclose(got[0], gradient, rtol=1e-11)
        np.testing.assert_allclose(got[1], hessian, rtol=1e-9)
    assert np.allclose(f([1, 0, 1])[0], [-0.5 / np.pi, 0, 0])  # a Lorentzian


def test_wofz_is_complex_and_analytic():
    x = cp.Symbol("x", value=0.7)
    assert np.isclose(cp.evaluate(special.wofz(x)), special.wofz(0.7)) and str(special.wofz(x)) == "wofz(x)"
    for direction in (1, 3 + 1j, 1j, -2 - 2j, 12 - 11j, 1e6 + 1e5j):
        e = special.wofz(direction * x)
        for order in (1, 2, 3):
            e = e.grad(x)
            with mp.workdps(80):
                z = direction * mp.mpf(0.7)
                exact = direction**order * mp.diff(lambda z: mp.exp(-z * z) * mp.erfc(-1j * z), z, order)
            assert np.isclose(cp.evaluate(e), complex(exact), rtol=1e-11, atol=0)
    with pytest.raises(cp.CasparError, match="gamma takes no complex numbers"):
        special.gamma(1j * x)


def test_x_log_y_where_x_is_zero():
    x, y = cp.Symbol("x", 3, value=[0, 0, 2]), cp.Symbol("y", 3, value=[0, 4, 4])
    e = special.xlogy(x, y).sum()
    assert np.isclose(cp.evaluate(e), 2 * np.log(4)) and cp.evaluate(e.grad(y)).tolist() == [0, 0, 0.5]
    assert cp.evaluate(e.grad(y)[1].grad(x))[1] == 0.25
    for f in (special.xlog1py, special.betaln, lambda a, b: special.entr(a) + b):
        assert np.allclose(cp.evaluate(f(x + 1, y + 2)), f(x.value + 1, y.value + 2), rtol=1e-13)


def test_the_logarithm_of_a_probability_does_not_underflow():
    x = cp.Symbol("x", value=-50.0)
    assert np.isclose(cp.evaluate(np.log(special.ndtr(x))), special.log_ndtr(-50.0))


ARITY = dict.fromkeys([*EXACT, "erfcx'", "digamma'", "j1'"], 1) | {"xlogy": 2, "xlog1py": 2, "voigt_profile": 3}


@pytest.mark.parametrize(("name", "arity"), [*ARITY.items(), ("wofz_real", 2), ("wofz_imag", 2)])
def test_intervals_hold_their_samples(name, arity):
    rng, shape, leaves = np.random.default_rng(0), (arity, 2000), [leaf() for _ in range(arity)]
    low = rng.normal(size=shape) * 10.0 ** rng.integers(-2, 3, shape)
    low = np.where(rng.random(shape) < 0.2, low.round(), low)
    high = low + 10 ** rng.uniform(-4, 2, shape) * (rng.random(shape) < 0.8)
    ends = np.where(rng.random(shape) < 0.05, -np.inf, low), np.where(rng.random(shape) < 0.05, np.inf, high)
    found = intervals.apply(name, list(map(intervals.Interval, *ends)))
    assert np.isfinite(found.high).mean() > 0.1
    inside = (low + (high - low) * rng.uniform(-0.1, 1.1, (20, *shape))).clip(low, high)
    inside = np.where(rng.random(inside.shape) < 0.2, inside.round(), inside).clip(low, high)
    (values,) = walk.evaluate(walk.expand([make(name, *leaves)]), lambda x, _: inside[:, leaves.index(x)])
    assert (found.holds(values) | (found.doubt & ~np.isfinite(values))).all()


@pytest.mark.parametrize(
    ("f", "box", "boxes"),
    [(special.gamma, (0.5, 3), 30), (special.j1, (0, 10), 60), (lambda x: special.voigt_profile(x, 1, 1), (1, 1.1), 4)],
)
def test_bounds_are_tight(f, box, boxes):
    x, values = cp.Symbol("x"), f(np.linspace(*box, 10_001))
    least, most = cp.Verifier(f(x), {x: box}, max_boxes=boxes).bounds()
    assert values.min() - 1e-2 < least <= values.min() and values.max() <= most < values.max() + 1e-2


def test_domains():
    def findings(cost):
        return str(cp.Problem(cost).check())

    a, between = cp.Symbol("a", value=2.0), cp.Symbol("b", value=-0.5, lower=-0.9, upper=-0.1)
    assert "gammaln(a) needs a > 0" in findings(special.gammaln(a))
    assert "needs" not in findings(special.gammaln(between) + special.gamma(cp.exp(a)))
    assert "needs a >= 0" in findings(a - special.xlogy(3, a))
    assert "needs" not in findings(special.xlogy([0, 1], between + np.array([0, 1])).sum())
    with pytest.raises(cp.ModelError, match="can never be defined"):
        cp.Problem(special.logit(between)).compile(target="numpy")
    guarded = cp.Problem(special.gammaln(a) + 9 * a).guard_domains()
    assert np.isclose(special.digamma(guarded.solve(target="numpy")[a]), -9)


def test_a_voigt_peak_is_fitted(target):
    t = np.linspace(-20, 20, 101)
    y = 5 * special.voigt_profile(t - 1, 1.2, 0.7) + np.random.default_rng(0).normal(0, 0.01, t.size)

    def residual(p):
        return p[0] * special.voigt_profile(t - p[1], p[2], p[3]) - y

    p = cp.Symbol("p", value=[3.0, 0, 1, 1])
    result = cp.Problem(cp.least_squares(residual(p))).solve(target=target)
    assert result.success and np.allclose(result[p], scipy.optimize.least_squares(residual, p.value).x, rtol=1e-5)


def test_another_process_opens_them(tmp_path):
    a, top = cp.Symbol("a", value=2.0), cp.Parameter("top", value=4.0)
    problem = cp.Problem(special.gammaln(a) + cp.simplify(special.digamma(top).grad(top)), [a <= special.gamma(top)])
    problem.compile(target="cpu").save(tmp_path / "saved")
    (tmp_path / "pickled").write_bytes(pickle.dumps(problem))
    for source in ("cp.load('saved', target='cpu')", "pickle.load(open('pickled', 'rb')).compile(target='cpu')"):
        script = f"import pickle, caspar as cp; print({source}.solve().cost)"
        cost = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
        assert np.isclose(float(cost), special.gammaln(1.46163214) + special.polygamma(1, 4))


def test_other_models_do_not_import_them():
    script = (
        "import sys, caspar as cp; cp.Problem(cp.exp(cp.Symbol('x') ** 2)).solve(target='numpy'); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert "caspar.ir.scalar.ops" in modules and not [m for m in modules if m.startswith("caspar") and "special" in m]


def test_pytorchs_twins():
    torch, x = pytest.importorskip("torch"), cp.Symbol("x", value=[0.2, 0.7])
    names = (
        "erfc erfcx ndtr log_ndtr logit gammaln digamma psi i0 i1 i0e i1e bessel_j0 bessel_j1 modified_bessel_i0 entr"
    )
    others = [torch.lgamma, torch.nn.functional.logsigmoid, lambda x: torch.xlogy(x, x)]
    for f in [*(getattr(torch.special, name) for name in names.split()), *others]:
        assert np.allclose(cp.evaluate(f(x)), f(torch.tensor(x.value)))


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (scipy.stats.norm.logcdf, r"special\.log_ndtr\(z\)"),
        (special.factorial, r"gamma\(n \+ 1\)"),
        (lambda x: special.polygamma(1, x), "digamma"),
        (lambda x: special.jv(0, x), "j0 and j1"),
        (special.exp10, "Did you mean exp"),
        (special.k0, "k0 does not work"),
    ],
)
def test_an_unsupported_function_names_the_nearest_way(function, advice):
    with pytest.raises(cp.SymbolicValueError, match=f"{advice}.*CustomKernel"):
        function(cp.Symbol("x"))
