"""Blocks are found however the unknowns are stored, and each entry comes back to its place."""

import numpy as np
import pytest
import scipy.optimize

import caspar as cp

FEW, MANY, ROWS = 5, 40, 300
RNG = np.random.default_rng(0)
WHO, WHAT, DATA = RNG.integers(FEW, size=ROWS), np.arange(ROWS) % MANY, RNG.normal(size=(ROWS, 3))
SIZE = 2 + 3 * FEW + 2 * MANY
START = RNG.uniform(-0.1, 0.1, SIZE)
LOWER, FIXED = -RNG.uniform(0.2, 0.6, SIZE), np.isin(np.arange(SIZE), [3, 4, 30, 77])


def row(shared, a, b, data):
    return np.stack([a[0] + b[0] + shared[0], a[1] - b[1] + np.sin(shared[1]), a[2] + b[0] + 0.3 * b[1] ** 2]) - data


def by_rows(z):
    return z[:2], z[2 : 2 + 3 * FEW].reshape(FEW, 3), z[2 + 3 * FEW :].reshape(MANY, 2)


def by_columns(z):
    return z[-2:], z[2 * MANY : -2].reshape(3, FEW).T, z[: 2 * MANY].reshape(2, MANY).T


#: How the parts lie in one vector; and the shapes of the symbols that it is cut into, with the parts from those.
STORAGE = {
    "flat": (by_rows, [SIZE], by_rows),
    "flat, by columns": (by_columns, [SIZE], by_columns),
    "by columns": (by_columns, [(2, MANY), (3, FEW), 2], lambda b, a, shared: (shared, a.T, b.T)),
    "apart": (
        by_columns,
        [MANY, MANY, FEW, FEW, FEW, (), ()],
        lambda x, y, a, b, c, s, t: (cp.stack([s, t]), cp.stack([a, b, c], axis=1), cp.stack([x, y], axis=1)),
    ),
}


def model(storage, index=lambda name, table: table):
    _, shapes, parts = STORAGE[storage]
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])[:-1]
    given = zip(shapes, *(np.split(x, ends) for x in (START, LOWER, FIXED)))
    symbols = [
        cp.Symbol(f"x{k}", value=x.reshape(shape), lower=low.reshape(shape), fixed=fixed.reshape(shape))
        for k, (shape, x, low, fixed) in enumerate(given)
    ]
    shared, a, b = parts(*symbols)
    errors = cp.vmap(lambda *own: row(shared, *own))(a[index("i", WHO)], b[index("j", WHAT)], DATA)
    return cp.least_squares(errors) + cp.least_squares(shared), symbols


def least(storage, tie=0.0):
    def residuals(free):
        (z := START.copy())[~FIXED] = free
        shared, a, b = STORAGE[storage][0](z)
        return np.r_[row(shared, a[WHO].T, b[WHAT].T, DATA.T).ravel(), shared, tie * (b[7, 0] - a[4, 2] - 0.3)]

    found = scipy.optimize.least_squares(residuals, START[~FIXED], bounds=(LOWER[~FIXED], np.inf), ftol=1e-14)
    (z := START.copy())[~FIXED] = found.x
    return z


def flat(result, symbols):
    return np.concatenate([np.ravel(result[x].tolist()) for x in symbols])


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("storage", STORAGE)
def test_the_many_blocks_are_eliminated(storage, where):
    cost, symbols = model(storage)
    solver = cp.Problem(cost).compile(target=where)
    system, result = solver._staged.method.system, solver.solve(tol=1e-9)
    assert (system.p.family.blocks, system.p.family.size) == (MANY, 2)
    assert len(system.stores) == 3 and result.success
    np.testing.assert_allclose(flat(result, symbols), least(storage), atol=1e-5)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_with_parameters_for_indices_and_with_a_constraint(where):
    cost, (z,) = model("flat, by columns", lambda name, table: cp.Parameter(name, value=table))
    _, a, b = by_columns(z)
    problem = cp.Problem(cost, [b[7, 0] - a[4, 2] == 0.3])
    result = problem.solve(target=where, method="lm", tol=1e-9, options={"linear_solver": "schur"})
    assert result.success
    np.testing.assert_allclose(result[z], least("flat, by columns", tie=1e4), atol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("storage", STORAGE)
def test_a_start_on_the_gpu(storage):
    cupy, (cost, symbols) = pytest.importorskip("cupy"), model(storage)
    result = cp.Problem(cost).solve({x: cupy.asarray(x.value) for x in symbols}, target="cuda", tol=1e-9)
    np.testing.assert_allclose(flat(result, symbols), least(storage), atol=1e-5)


def test_arrays_that_are_read_at_different_rows_stay_apart():
    x, y = (cp.Symbol(name, value=np.zeros(MANY)) for name in "xy")
    cost = cp.least_squares(x + y - DATA[:MANY, 0]) + cp.least_squares(x[WHAT] - 2 * y[WHO] - DATA[:, 1])
    solver = cp.Problem(cost).compile(target="numpy", options={"linear_solver": "pcg"})
    assert [family.size for family in solver._staged.method.system.stores] == [1, 1]
    eye = np.eye(MANY)
    expected = np.linalg.lstsq(np.block([[eye, eye], [eye[WHAT], -2 * eye[WHO]]]), np.r_[DATA[:MANY, 0], DATA[:, 1]])[0]
    np.testing.assert_allclose(solver.solve(tol=1e-10).x, expected, atol=1e-7)
