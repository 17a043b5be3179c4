"""`str` and `simplify`."""

import numpy as np
import pytest
from array_programs import random_program
from formulas import formulas

import caspar as cp

x, v, M, a, b = cp.Symbol("x", 2), cp.Symbol("v", 50), cp.Symbol("M", (2, 2)), cp.Symbol("a"), cp.Parameter("b")
PUBLIC = {name: getattr(cp, name) for name in cp.__all__}
NAMES = PUBLIC | {"x": x, "v": v, "M": M, "a": a, "b": b, "A": np.ones((3, 2)), "index": np.array([4, 1])}
AS_WRITTEN = """
(x[0] - 1)**2 + 100*(x[1] - x[0]**2)**2; a - (b - 1); a - b - 1; a/(b*a); a/b*a; -a**2; (-a)**2; a**-2; (-2)**a
a**b**2; (a**b)**2; -(a + b); a*-b; 0.25*a + 1e-09; a % 3 + a//2; abs(a); atan2(a, b); a > 0; a != b; a <= b
(a > 0) & ~(b < 1) | (a == b); where(a >= 1, sqrt(a), 0); A @ x; M @ (M @ x); (M + 1) @ M.T; norm(v); norm(M, axis=1)
v[1:] - v[:49]; v[::-1]; v[3:9:2]; M[:, 0]; M[0]; x[:, None]; (x + 1)[0]; v[index]; v[[1, 2]]; v[b]; x + [1, 2.5]
v.reshape(5, 10); Sum(v**2); Sum(M, axis=0); Product(v); logsumexp(v); softmax(v); stack([a, b + 1]); trace(M)
concatenate([x, v]); segment_sum(x, [0, 0], 3); diag(x); diag(M)
"""


@pytest.mark.parametrize("text", AS_WRITTEN.strip().replace("\n", "; ").split("; "))
def test_a_formula_prints_as_it_was_written(text):
    e = eval(text, NAMES)
    assert str(e) == repr(e) == f"{e}" == text


def test_other_spellings():
    assert str(v.max() + v.mean() + v.cumsum()) == "max(v) + mean(v) + cumsum(v)"
    assert str(cp.vmap(lambda row: row @ x)(M)) == "[M[i] @ x for i in range(2)]"
    assert str((x @ x).grad(x)) == "grad(x @ x, x)"
    assert str(cp.least_squares(x - 1)) == "0.5*Sum((x - 1)**2)"
    assert str(cp.least_squares(M, cp.log1p)) == "0.5*Sum(log1p(Sum(M**2, axis=1)))"
    assert str(cp.diff(cp.Parameter("p", (None,)))) == "p[1:] - p[:-1]"
    assert str(v * np.ones(50)) == "v*<array of shape (50,)>"
    assert str(cp.stack(list(v))) == "stack([v[0], v[1], v[2], ..., v[47], v[48], v[49]])"


@pytest.mark.parametrize("seed", range(5))
def test_the_text_is_python_for_the_same_formula(seed):
    symbols, values, expressions = formulas(seed)
    for e in expressions:
        *definitions, text = str(e).split("; ")
        names = PUBLIC | {s.name: s for s in symbols}
        exec("; ".join(definitions), names)
        np.testing.assert_array_equal(cp.evaluate(eval(text, names), values), cp.evaluate(e, values))


def test_large_formulas_print_briefly():
    wide = deep = a
    for _ in range(60):
        wide = (cp.sin(wide) + cp.cos(wide)) / 2
    for _ in range(100_000):
        deep = cp.sin(deep)
    assert len(str(wide)) < 3000
    assert "..." not in str(wide)
    assert len(str(deep)) < 3000


SIMPLER = {
    "a + 2*a": "3*a",
    "x[0] + x[1] + x[0]": "2*x[0] + x[1]",
    "sin(x[0])**2 + cos(x[0])**2": "1",
    "b*(sin(a)**2 + a + cos(a)**2)": "b*(a + 1)",
    "a*b*a/b": "a**2",
    "(a + 1 - 3)*1 + 0": "a - 2",
    "a*2*3 + exp(0)": "6*a + 1",
    "-(a*3)": "-3*a",
    "2*a*(3*b)": "6*a*b",
    "a + 0.25 + b - 3": "a - 2.75 + b",
    "log(1 + a)": "log1p(a)",
    "exp(a) - 1": "expm1(a)",
    "sqrt(a**2 + b**2)": "hypot(a, b)",
    "log(exp(a) + exp(b))": "logaddexp(a, b)",
    "log(Sum(exp(v)))": "logsumexp(v)",
    "A @ x + A @ x": "2*(A @ x)",
    "Sum(v + v)": "Sum(2*v)",
    "stack([a + a, b - b])": "stack([2*a, 0])",
    "norm(v*1)": "norm(v)",
    "x - x": "broadcast_to(0, (2,))",
    "(a**3 + sin(a)).grad(a)": "cos(a) + 3*a**2",
    "log(a).grad(a)": "1/a",
    "(x[0]**2*x[1]).grad(x)": "stack([2*x[0]*x[1], x[0]**2])",
    "2*(a**2).grad(a) + a": "5*a",
}


@pytest.mark.parametrize("text", SIMPLER)
def test_simplify(text):
    e, rng = eval(text, NAMES), np.random.default_rng(0)
    values = {s: rng.uniform(1, 2, s.shape) for s in (x, v, a, b)}
    assert str(cp.simplify(e)) == SIMPLER[text]
    np.testing.assert_allclose(cp.evaluate(cp.simplify(e), values), cp.evaluate(e, values), strict=True)


@pytest.mark.parametrize("seed", range(5))
def test_simplify_keeps_values_and_derivatives(seed):
    (first, *_), values, expressions = formulas(seed)
    for e in expressions:
        slope = e.sum().grad(first)
        for simple, original in [
            (cp.simplify(e), e),
            (cp.simplify(e).sum().grad(first), slope),
            (cp.simplify(slope), slope),
        ]:
            np.testing.assert_allclose(
                cp.evaluate(simple, values), cp.evaluate(original, values), atol=1e-12, strict=True
            )


@pytest.mark.parametrize("seed", range(40))
def test_simplify_keeps_array_programs(seed):
    start, program = random_program(seed)
    e = cp.simplify(program(cp.Symbol("x", value=start)))
    np.testing.assert_allclose(cp.evaluate(e), program(start), atol=1e-10, strict=True)
