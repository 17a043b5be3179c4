"""`sinc`, `polyval`, `einsum`, `convolve`, `interp` and `spline`, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline, make_interp_spline
from scipy.special import spherical_jn

import caspar as cp

rng = np.random.default_rng(0)
KINDS = [np.asarray, lambda a: cp.Parameter("p", value=a), lambda a: cp.Symbol("s", value=a)]


def symbols(*arrays):
    return [cp.Symbol(f"x{k}", value=a) for k, a in enumerate(arrays)]


def check(e, expected, tolerance=1e-12):
    value = cp.evaluate(e)
    assert value.shape == np.shape(expected)
    assert_allclose(value, expected, tolerance, tolerance)


def test_sinc_is_smooth_at_zero():
    at, t = np.array([0, 1e-200, 1e-9, -1e-4, 0.159, 0.16, -2.3, 40]), cp.Symbol("t", value=0.0)
    e, (j0, j1, j2) = np.sinc(at + t), (spherical_jn(k, np.pi * abs(at) + 1e-30) for k in range(3))
    check(e, np.sinc(at), 1e-15)
    check(e.jacobian(t), -np.pi * j1 * np.sign(at), 1e-14)
    check(e.hessian(t), np.pi**2 * (2 * j2 - j0) / 3, 1e-13)
    check(np.sinc(at * 0.1j + t), np.sinc(at * 0.1j))


@pytest.mark.parametrize("n", [0, 1, 4, 40])
def test_polyval(n):
    p, at, t = rng.normal(size=n), np.array([[0, -0.9, 1.1]]), cp.Symbol("t", value=0.0)
    check(np.polyval(*symbols(p, at)), np.polyval(p, at))
    check(np.polyval(p, at + t).hessian(t), np.polyval(np.polyder(p, 2), at))
    check(np.polyval(p, 1j * (at + t)), np.polyval(p, 1j * at))


EINSUMS = {
    "ij,jk": [(2, 3), (3, 40)],
    "ba,Ca": [(2, 3), (4, 3)],
    "ii": [(3, 3)],
    "iji->ji": [(3, 2, 3)],
    "...ij,...j->...i": [(5, 1, 2, 3), (4, 3)],
    "i...,i...": [(3, 2), (3,)],
    "ij,ij->j": [(1, 3), (4, 3)],
    "i, ij, jk, k, ->": [(40,), (40, 50), (50, 3), (3,), ()],
    "ni,nj,nk,l->kij": [(6, 2), (6, 3), (6, 4), (2,)],
}


@pytest.mark.parametrize("subscripts", EINSUMS)
def test_einsum(subscripts):
    arrays = [rng.normal(size=shape) for shape in EINSUMS[subscripts]]
    first, *others = symbols(*arrays)
    check(np.einsum(subscripts, first, *others, optimize=True), np.einsum(subscripts, *arrays))
    check(np.einsum(subscripts, first + 1j, *arrays[1:]), np.einsum(subscripts, arrays[0] + 1j, *arrays[1:]))


def test_einsum_with_lists_and_in_pairs():
    a = rng.normal(size=(200, 200)) / 14
    (x,) = symbols(a)
    check(np.einsum(x, [0, 1], a[0], [...], [..., 1]), np.einsum(a, [0, 1], a[0], [...], [..., 1]))
    chain = np.einsum("ij,kl,jk,lm,m->i", x, x, x, x, a[0])  # as one sum, it has 200⁵ terms
    check(chain, a @ a @ a @ a @ a[0])


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolve(mode):
    rows = cp.Parameter("rows", (None,))
    for n, m in [(1, 1), (7, 4), (4, 7), (5, 5), (3, 60), (90, 40)]:
        a, v = rng.normal(size=n), rng.normal(size=m)
        (x, y), rows.value = symbols(a, v), a
        check(np.convolve(np.sin(x), y + 1j, mode), np.convolve(np.sin(a), v + 1j, mode))
        check(np.convolve(rows, y, mode), np.convolve(a, v, mode))
    check(np.convolve(x, v, mode).jacobian(x).T, [np.convolve(unit, v, mode) for unit in np.eye(n)])


@pytest.mark.parametrize("options", [{}, {"left": -7, "right": 9}, {"period": -2.5}])
@pytest.mark.parametrize("xp", [[1], [0, 1], [-1, 0, 0, 0.2, 1.3, 1.3], np.sort(rng.normal(size=70))], ids=len)
def test_interp(xp, options):
    xp = np.unique(xp) if "period" in options else xp
    fp, at = rng.normal(size=len(xp)), np.r_[xp, 3 * rng.normal(size=20)]
    for points, knots, values in [(2, 0, 0), (0, 0, 2), (2, 0, 2), (1, 1, 1), (0, 2, 0)]:
        knots = xp if "period" in options else KINDS[knots](xp)
        check(np.interp(KINDS[points](at), knots, KINDS[values](fp), **options), np.interp(at, xp, fp, **options))
    check(np.interp(*symbols(at), xp, 1j * fp + 1, **options), np.interp(at, xp, 1j * fp + 1, **options))


def test_interp_of_what_is_not_finite_or_not_sorted():
    check(np.interp(*symbols([np.nan, -np.inf, np.inf]), [0, 1, 3], [4, 5, 6]), [np.nan, 4, 6])
    assert np.isnan(cp.evaluate(np.interp(0.5, cp.Parameter("xp", 3), [4, 5, 6]), {"xp": [0, 2, 1]}))


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(("n", "degree"), [(2, 3), (3, 3), (4, 3), (9, 1), (9, 2), (9, 3), (200, 3), (20, 5)])
def test_spline(n, degree, periodic):
    knots, values = np.cumsum(10 ** rng.uniform(-1, 1, n)), rng.normal(size=(n, 2))
    values[-1] = values[0] if periodic else values[-1]
    ends = "periodic" if periodic else "not-a-knot"
    if degree == 3:
        theirs = CubicSpline(knots, values, bc_type=ends)
    else:
        theirs = make_interp_spline(knots, values, degree, bc_type=ends if periodic else None)
    at, t = np.r_[knots[:9], rng.uniform(knots[0] - 1, knots[-1] + 1, 40), knots[0] - 0.1], cp.Symbol("t", value=0.0)
    outside = "periodic" if periodic else True
    for kind in KINDS:
        for x in (at, at + t):
            e = cp.spline(knots, kind(values), x, degree=degree, periodic=periodic)
            check(e, theirs(at, extrapolate=outside), 1e-9)
    if n == 9 and degree == 3:
        check(e.jacobian(t), theirs(at, 1), 1e-10)
        check(e.hessian(t), theirs(at, 2), 1e-10)


KNOTS = np.cumsum(rng.uniform(0.5, 2, 80))
TRUTH = np.sin(KNOTS / 5)


def test_fitting_values_at_points_that_change(tmp_path):
    at, y, values = cp.Parameter("at", (None,)), cp.Parameter("y", (None, 2)), cp.Symbol("values", 80)
    model = cp.stack([cp.spline(KNOTS, values, at), np.interp(at, KNOTS, values)], -1)
    cp.Problem(cp.least_squares(model - y)).compile(target="cpu").save(tmp_path / "fit")
    solver = cp.load(tmp_path / "fit", target="cpu")
    for n in (300, 300, 350):
        points = np.linspace(KNOTS[0], KNOTS[-1], n) + rng.normal(size=n) / 10
        data = np.stack([CubicSpline(KNOTS, TRUTH)(points), np.interp(points, KNOTS, TRUTH)], -1)
        result = solver.solve(params={"at": points, "y": data})
        assert result.success
        assert_allclose(result.x, TRUTH, atol=1e-6)


def test_a_compiled_fit(target):
    """A tabulated line shape, shifted and blurred, on a background."""
    t, lags = np.linspace(20, 60, 150), np.arange(-6, 7)

    def model(b, spline):
        shape = spline(KNOTS, TRUTH, t - b[0]) + np.interp(b[1] * t, KNOTS, TRUTH**2)
        return np.convolve(shape, np.sinc(lags * b[2]), "same") + np.polyval(b[3:], t)

    def theirs(b):
        return model(b, lambda knots, values, x: CubicSpline(knots, values)(x))

    y, start = theirs(np.array([1.5, 1.1, 0.2, 0.03, -1])) + rng.normal(size=150) / 100, [1, 1.08, 0.22, 0, 0]
    b = cp.Symbol("b", value=start)
    result = cp.Problem(cp.least_squares(model(b, cp.spline) - y)).solve(target=target)
    assert result.success
    assert_allclose(result.x, scipy.optimize.least_squares(lambda b: theirs(b) - y, start).x, 1e-5)


def test_a_spline_has_no_kink_at_a_knot():
    x, level = cp.Symbol("x", value=KNOTS[2] + 0.1), cp.Parameter("level", value=TRUTH[2])
    result = cp.Problem((cp.spline(KNOTS, TRUTH, x) - level) ** 2).solve(target="numpy")
    assert_allclose(result.sensitivity(x, level), 1 / CubicSpline(KNOTS, TRUTH)(KNOTS[2], 1))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: np.einsum("ij", x), "each axis"),
        (lambda x: np.einsum("i,i", x, x[1:]), "must match"),
        (lambda x: np.einsum("i->j", x), "the output"),
        (lambda x: np.convolve(x[None], x), "two vectors"),
        (lambda x: np.convolve(x, x, "ful"), "Did you mean"),
        (lambda x: np.interp(x, [2, 1], [0, 1]), "argsort"),
        (lambda x: np.interp(0, [1, 2], x), "one fixed length"),
        (lambda x: cp.spline([0, 1, 1], x, 0), "greater than"),
        (lambda x: cp.spline(x, x, 0), "knots must be real numbers"),
        (lambda x: cp.spline([0, 1], x, 0), "a row of values"),
        (lambda x: cp.spline([0, 1, 2], [0, 1, np.nan], x), "finite"),
        (lambda x: cp.spline([0, 1, 2], [0, 1, 2], x, periodic=True), "equal values"),
    ],
)
def test_mistakes(call, cause):
    with pytest.raises(cp.ModelError, match=cause) as caught:
        call(cp.Symbol("x", 3))
    assert caught.value.file == __file__
