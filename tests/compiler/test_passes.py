"""Products with one large matrix that share a pass over it, against NumPy."""

import numpy as np
import pytest
from scipy import special

import caspar as cp
from caspar.compiler.codegen.pass_kernel import PassKernel

RNG = np.random.default_rng(0)
#: No count is a multiple of a register, a block or a slice.
X, W = RNG.normal(size=(2003, 67)), RNG.normal(size=(67, 3)) / 8


@pytest.fixture
def shared(monkeypatch):
    """For each pass that is staged, how many products it has."""
    counts, run = [], PassKernel.run
    monkeypatch.setattr(PassKernel, "run", lambda self: (counts.append(len(self._columns)), run(self)))
    return counts


def test_a_gradient_with_several_values_for_each_row(shared):
    w, b, x = cp.Symbol("w", (67, 3)), cp.Symbol("b", 3), cp.Parameter("x", (None, 67))
    z = x @ w + b
    cost = cp.Sum(cp.logsumexp(z, axis=1))
    f = cp.function([w, b, x], [cost, cost.grad(w), cost.grad(b), z], target="cpu")
    for rows in (2003, 5, 1):
        logits = X[:rows] @ W + [0, 1, 2]
        p = special.softmax(logits, axis=1)
        expected = special.logsumexp(logits, axis=1).sum(), X[:rows].T @ p, p.sum(0), logits
        for found, value in zip(f(W, [0, 1, 2], X[:rows]), expected):
            np.testing.assert_allclose(found, value, rtol=1e-11, atol=1e-12)
    assert shared


def test_rows_that_are_left_out_pass_on_no_nan(shared):
    w, kept = cp.Symbol("w", 67), RNG.random(2003) < 0.9
    cost = cp.Sum(cp.where(kept, cp.exp(np.where(kept[:, None], X, np.nan) @ w), 0))
    found = cp.function([w], cost.grad(w), target="cpu")(W[:, 0])
    np.testing.assert_allclose(found, np.exp(X[kept] @ W[:, 0]) @ X[kept], rtol=1e-11)
    assert shared == [2]


def test_rows_that_read_other_rows_wait_for_them():
    w = cp.Symbol("w", 67)
    z, v = X @ w, X @ W[:, 0]
    found = cp.function([w], [(z[::-1] * z) @ X, (z - cp.Sum(z)) @ X, z @ X], target="cpu")(W[:, 0])
    np.testing.assert_allclose(found, [(v[::-1] * v) @ X, (v - v.sum()) @ X, v @ X], rtol=1e-10)


def test_sums_over_few_columns_share_a_rule_unless_one_needs_another():
    x, w = X.reshape(-1)[:30_000].reshape(-1, 6), cp.Symbol("w", 6)
    cost, p = cp.log(cp.Sum(cp.exp(x @ w))) + cp.Sum(cp.sin(x @ w)), W[:6, 0]
    value, gradient = cp.function([w], [cost, cost.grad(w)], target="cpu")(p)
    assert value == pytest.approx(special.logsumexp(x @ p) + np.sin(x @ p).sum(), rel=1e-12)
    np.testing.assert_allclose(gradient, (special.softmax(x @ p) + np.cos(x @ p)) @ x, rtol=1e-11)
