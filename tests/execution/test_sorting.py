"""Set-up's sorting and copying, on the host and on a GPU, with arrays that are shared among threads."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import caspar as cp
from caspar import copies, threads
from caspar.execution import sorting
from caspar.model import key

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(threads, "LEAST_BYTES", 64)
    monkeypatch.setattr(copies, "LEAST_BYTES", 64)
    monkeypatch.setattr("caspar.system.cores", lambda: 3)
    monkeypatch.setattr("caspar.backends.cuda.transfers.LEAST_BYTES", 64)
    monkeypatch.setattr("caspar.backends.memory.HOST_ROWS", 100)
    monkeypatch.setattr("caspar.backends.memory.DEVICE_ROWS", 100)
    monkeypatch.setattr(sorting, "SMALL", 0)


def ratings(data, i, j, few=7, many=300):
    a, b = cp.Symbol("a", value=np.zeros((few, 2))), cp.Symbol("b", value=np.zeros((many, 2)))
    return cp.Problem(cp.least_squares(a[i] + 2 * b[j] - data) + cp.least_squares(b) + cp.least_squares(a))


def exact(data, i, j, few=7, many=300):
    picks = sp.hstack([sp.eye(few, format="csr")[i], 2 * sp.eye(many, format="csr")[j]])
    return spsolve((picks.T @ picks + sp.eye(few + many)).tocsc(), picks.T @ data.astype(float)).ravel()


@pytest.mark.parametrize("where", TARGETS)
def test_data_in_float32_take_less_memory_and_lose_nothing(where):
    rng = np.random.default_rng(0)
    i, j, data = rng.integers(7, size=5000), rng.integers(290, size=5000), rng.normal(size=(5000, 2))
    narrow, wide, unrounded = (
        ratings(x, i, j).solve(target=where, options={"linear_solver": "schur"})
        for x in (data.astype(np.float32), data.astype(np.float32).astype(float), data)
    )
    assert narrow.success
    assert where == "cuda" or narrow.memory_bytes < wide.memory_bytes - 60_000  # there the sort makes this peak
    np.testing.assert_allclose(narrow.x, wide.x, atol=1e-13)
    np.testing.assert_allclose(unrounded.x, exact(data, i, j), atol=1e-6)
    assert unrounded.cost != wide.cost


@pytest.mark.parametrize("where", TARGETS)
def test_rows_in_any_order_and_indices_that_change(where):
    rng, i, j = np.random.default_rng(1), cp.Parameter("i", 999), cp.Parameter("j", 999)
    data = cp.Parameter("data", (999, 2))
    solver = ratings(data, i, j).compile(target=where, options={"linear_solver": "schur"})
    for arranged in (np.sort, lambda x: x, lambda x: np.sort(x)[::-1], np.zeros_like):
        given = {i: arranged(rng.integers(7, size=999)), j: arranged(rng.integers(300, size=999))}
        for _ in range(2):
            given[data] = rng.normal(size=(999, 2))
            expected = exact(given[data], given[i], given[j])
            np.testing.assert_allclose(solver.solve(params=given, tol=1e-10).x, expected, atol=1e-7)


@pytest.mark.parametrize("limit", [1, 50, 2**40, 2**53, 2**54, 2**62])
def test_the_sort_is_stable_for_keys_of_any_size(limit):
    keys = np.random.default_rng(2).choice([0, limit // 2, limit - 1], 1000)
    np.testing.assert_array_equal(sorting.stable_order(keys.copy(), limit, np), np.argsort(keys, kind="stable"))


def test_a_digest_sees_every_piece_whatever_the_threads(monkeypatch):
    monkeypatch.setattr(key, "HASHED_BYTES", 96)
    changed = [np.arange(100) == k for k in range(-1, 100)]
    digests = [key._digest(x.astype(float)) for x in changed]
    monkeypatch.setattr("caspar.system.cores", lambda: 1)
    assert len(set(digests)) == 101 and digests == [key._digest(x.astype(float)) for x in changed]


def test_an_index_out_of_range_is_found_in_any_part():
    x = cp.Symbol.vector("x", 10)
    for row in (0, 500, 999):
        with pytest.raises(IndexError, match=f"row {row} "):
            x[np.where(np.arange(1000) == row, 10, 0)]
