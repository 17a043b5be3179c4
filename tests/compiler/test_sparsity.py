"""Patterns, against the derivatives that are not zero at random points."""

import numpy as np
import pytest
import scipy.sparse
from array_programs import random_program

import caspar as cp


def seen(e, x, order, points=6):
    """The entries that are not zero at some random point."""
    rng = np.random.default_rng(0)
    derivative = e.jacobian(x) if order == 1 else (e * rng.uniform(1, 2, e.shape)).sum().hessian(x)
    found = sum(abs(cp.evaluate(derivative, {x: rng.normal(size=x.shape)})) for _ in range(points))
    return np.reshape(found, (e.size if order == 1 else x.size, x.size)) > 0


def pattern(e, x, order=1):
    result = cp.sparsity(e, x, order)
    assert isinstance(result, scipy.sparse.sparray)
    assert result.dtype == bool
    assert result.data.all()
    return result.toarray()


def band(n):
    return np.eye(n) - 2 * np.eye(n, k=2)


CASES = {
    "elementwise": lambda x, n: cp.sin(x),
    "linear": lambda x, n: 2 * x[::-1] + x[0],
    "constant": lambda x, n: cp.asexpr(np.ones(3)),
    "steps": lambda x, n: cp.floor(x),
    "cancelled": lambda x, n: x**2 + x[0] - x[0],
    "rosenbrock": lambda x, n: cp.Sum((x[1:] - x[:-1] ** 2) ** 2),
    "loop": lambda x, n: cp.stack([x[i] * x[(3 * i) % n] for i in range(n)]),
    "zeros_in_a_matrix": lambda x, n: cp.sin(band(n) @ x),
    "zero_rows": lambda x, n: x * (np.tril(band(n).T, -1) @ x),
    "quadratic_form": lambda x, n: x @ band(n) @ x,
    "zero_weights": lambda x, n: cp.exp(np.arange(n) % 2 * x).sum(),
    "computed_zeros": lambda x, n: (cp.asexpr(band(n)).sum(0) + 1) * x**2,
    "mask": lambda x, n: cp.where(np.arange(n) % 3 == 0, x**2, x[::-1]),
    "masked_sum": lambda x, n: cp.where(np.arange(n) < 2, x, 0).sum() ** 2,
    "sparse": lambda x, n: (scipy.sparse.csr_array(band(n)) @ x) ** 2,
    "cumsum": lambda x, n: cp.sin(x.cumsum()),
    "part_of_a_cumsum": lambda x, n: cp.sin(x.cumsum())[2],
    "repeated_cumsum": lambda x, n: cp.concatenate([x.cumsum(), x[::-1].cumsum() ** 2]),
    "product": lambda x, n: cp.Product(x[1:]),
    "segment_sum": lambda x, n: cp.segment_sum(x, np.arange(n) % 3, 4) ** 2,
    "gather": lambda x, n: x[[0, 2, 2]] * x[[1, 2, 4]],
    "vmap": lambda x, n: cp.vmap(lambda r: r[0] * r[1])(x.reshape(-1, 2)),
    "softmax": lambda x, n: cp.softmax(x.reshape(2, -1), 1),
    "gradient": lambda x, n: cp.Sum(cp.diff(x) ** 4).grad(x),
    "empty": lambda x, n: x[:0],
}


@pytest.mark.parametrize("n", [6, 70])
@pytest.mark.parametrize("name", CASES)
def test_patterns_are_exact(name, n):
    x = cp.Symbol("x", n)
    e = CASES[name](x, n)
    for order in (1, 2):
        np.testing.assert_array_equal(pattern(e, x, order), seen(e, x, order, points=1))


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_are_covered(seed):
    start, program = random_program(seed, 4)
    x = cp.Symbol("x", start.shape)
    e = program(x) ** 2
    for order in (1, 2):
        assert (pattern(e, x, order) >= seen(e, x, order, points=1)).all()


def test_every_branch_is_covered():
    x, p = cp.Symbol("x", value=np.zeros(40)), cp.Parameter("p", value=0.0)
    e = cp.stack([cp.where(x[0] > 0, x[1] ** 2, x[2] * x[3]), cp.maximum(x[4], x[5]), p * x[6], x[7:].max()])
    assert [list(row.nonzero()[0]) for row in pattern(e, x)] == [[1, 2, 3], [4, 5], [6], list(range(7, 40))]
    assert np.argwhere(pattern(e, x, 2)).tolist() == [[1, 1], [2, 3], [3, 2]]


def test_indices_from_parameters_and_symbols():
    x, t, weights = cp.Symbol("x", 4), cp.Symbol("t"), cp.Parameter("weights", 2)
    rows = cp.Parameter("rows", (None,), value=[3, -4])
    assert pattern(weights * x[rows], x).tolist() == [[0, 0, 0, 1], [1, 0, 0, 0]]
    assert pattern(x[cp.floor(t)], x).all()
    assert pattern(x[cp.floor(t)] ** 2, x, 2).diagonal().all()
    assert pattern(x**2, x[1:3]).tolist() == [[0, 0], [1, 0], [0, 1], [0, 0]]
    with pytest.raises(cp.ModelError, match="'k' has no value"):
        cp.sparsity(x[cp.Parameter("k")], x)
    with pytest.raises(cp.ModelError, match="order"):
        cp.sparsity(x, x, order=3)


def test_manifolds_have_tangent_columns():
    x = cp.Symbol("x", (2, 3), manifold=cp.Manifold(3, 2, lambda x, d: x + cp.stack([d[0], d[1], d[0] * d[1]])))
    assert pattern(x[1], x).tolist() == [[0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    assert np.argwhere(pattern(x[1], x, 2)).tolist() == [[2, 3], [3, 2]]


def test_a_million_rows():
    n = 1_000_000
    x = cp.Symbol("x", n)
    residuals = x[1:] - x[:-1] ** 2
    assert cp.sparsity(residuals, x).nnz == 2 * (n - 1)
    assert cp.sparsity(cp.least_squares(residuals), x, order=2).nnz == 3 * n - 2
    assert cp.sparsity(x.cumsum().sum(), x).nnz == n
