"""Data in containers that mean more than their numbers, at every door: read as they are meant, or refused."""

import datetime
import decimal
import fractions
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import caspar as cp

pd, torch = pytest.importorskip("pandas"), pytest.importorskip("torch")

VALUE = np.array([1.0, 2.0])
MASKED = np.ma.masked_equal([1, -999.0], -999)


class Quantity(np.ndarray):
    unit = object()


REFUSED = {
    "masked": [MASKED, list(MASKED), MASKED.astype(object)],
    "missing": [pd.array([1, None]), pd.Series([1.5, None], dtype="Float64"), pd.Categorical([1, None])],
    "dates": [
        np.array([1, 2], "datetime64[D]"),
        pd.Series(pd.date_range("2020", periods=2, tz="UTC")),
        [datetime.date(2020, 1, 1)] * 2,
    ],
    "durations": [np.array([1, 2], "timedelta64[s]"), pd.to_timedelta([1, 2], "s"), [datetime.timedelta(1)] * 2],
    "complex": [VALUE + 1j, np.array([1, np.complex128(1j)], object), torch.tensor([1j, 2]).conj()],
    "text": [["1", "2"], np.array([b"1", b"2"]), pd.Series(["1", "2"]), pd.Categorical(["1", "2"])],
    "None": [[1, None]],
    "toarray": [scipy.sparse.coo_array(VALUE)],
    r"2\*\*53": [np.array([1, 2**53 + 1]), [1, -(2**53) - 1], torch.tensor([1, 2**53 + 1])],
    "units": [VALUE.view(Quantity)],
}
READ = [
    np.ma.array(VALUE, mask=False),
    pd.Series([1, 2], dtype="Int64"),
    pd.Series([1, 2], dtype=pd.CategoricalDtype([2, 1])),
    [fractions.Fraction(1), decimal.Decimal(2)],
    range(1, 3),
    torch.tensor(VALUE, requires_grad=True),
    list(torch.tensor(VALUE, requires_grad=True)),
    torch.tensor(VALUE).bfloat16(),
    torch.tensor(VALUE).to_sparse(),
    torch.tensor(-1j * VALUE).conj().imag,
]


@pytest.fixture(scope="module")
def doors():
    """Each gives back the two numbers that go in."""
    x, p = cp.Symbol("x", value=[0, 0]), cp.Parameter("p", value=[0, 0])
    solver, function = cp.Problem(cp.least_squares(x - p)).compile(), cp.function([p], p, target="numpy")
    earlier = solver.solve()
    return [
        lambda data: cp.evaluate(x + data),
        lambda data: cp.evaluate(cp.stack([x, data]))[1],
        lambda data: cp.evaluate([data, data])[0],
        lambda data: cp.evaluate(p, {p: data}),
        lambda data: cp.Parameter("q", value=data).value,
        lambda data: cp.evaluate(cp.Symbol("y", 2, lower=data).lower),
        lambda data: solver.solve(params={p: data}, warm_start=earlier).x,
        lambda data: solver.solve(data, max_iter=0).x,
        lambda data: solver.solve_batch(params={p: [data, data]}).x[0],
        function,
    ]


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_lose_its_meaning_is_refused(cause, doors):
    for data in REFUSED[cause]:
        if cause == "complex":  # a formula takes them
            assert all(np.allclose(door(data), [complex(z) for z in data]) for door in doors[:3])
        for door in doors[3:] if cause == "complex" else doors:
            with pytest.raises(cp.ModelError, match=cause):
                door(data)


@pytest.mark.parametrize("data", READ, ids=lambda data: type(data).__name__)
def test_the_rest_is_read(data, doors):
    for door in doors:
        assert np.allclose(door(data), VALUE)


def test_a_mask_on_the_left_or_in_an_index():
    x = cp.Symbol("x", 2)
    for call in (
        lambda: cp.least_squares(MASKED - x),
        lambda: MASKED / x,
        lambda: np.hypot(MASKED, x),
        lambda: MASKED @ x,
        lambda: x[np.ma.masked_equal([0, 1], 1)],
        lambda: x[MASKED > 0],
        lambda: cp.Symbol("y", 2, fixed=MASKED > 0),
    ):
        with pytest.raises(cp.CasparError, match="masked"):
            call()


def test_large_integers_that_are_exact():
    assert cp.evaluate(cp.asexpr(np.array([2**62, -(2**53)]))).tolist() == [2**62, -(2**53)]


@cp.kernel
def copy(source, to):
    to[cp.tid()] = source[cp.tid()]


def test_a_kernels_arguments():
    for data in (MASKED, list(MASKED), VALUE.view(Quantity), pd.array([1, None]), np.timedelta64(1, "ns")):
        with pytest.raises(cp.ModelError, match=r"masked|units|missing|duration"):
            cp.launch(copy, 2, data, np.zeros(2), target="numpy")
    for data in (READ[0], *READ[-4:]):
        cp.launch(copy, 2, data, to := np.zeros(2), target="numpy")
        assert to.tolist() == [1, 2]
    with pytest.raises(cp.ModelError, match="can change"):
        cp.launch(copy, 2, VALUE, READ[-1], target="numpy")


def test_a_sharded_array_is_copied():
    pytest.importorskip("jax")
    code = """if True:
        import jax, numpy as np, caspar as cp
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("b",))
        rows = jax.device_put(np.eye(2), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("b")))
        x, p = cp.Symbol("x", 2), cp.Parameter("p", 2)
        solver = cp.Problem(cp.least_squares(x - p)).compile(target="numpy")
        assert np.allclose(solver.solve_batch(params={p: rows}).x, np.eye(2))
        assert np.allclose(cp.evaluate(cp.asexpr(rows.astype("bfloat16"))), np.eye(2))
    """
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | flags)
