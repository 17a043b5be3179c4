"""Sums over rows of differing number become one loop, and keep their values and their gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import caspar as cp
from caspar.compiler.lower.lowering import Lowering
from caspar.ir.stages import sources, stages

RNG = np.random.default_rng(0)
LENGTHS = RNG.permutation([1, 2, 3, 3, 4, 5, 7, 9, 12, 13, 20, 33, 40, 41, 70, 90])
ENDS = np.cumsum(LENGTHS)
SEEN, DATA = [RNG.integers(50, size=n) for n in LENGTHS], [RNG.normal(size=(n, 3)) for n in LENGTHS]
VALUES = [RNG.normal(size=shape) for shape in [(len(LENGTHS), 3, 3), (50, 3), (ENDS[-1], 3)]]


def mapped(f, *arrays):
    return cp.vmap(f)(*arrays) if isinstance(arrays[0], cp.Expr) else np.array([*map(f, *arrays)])


#: The residuals of image k, for symbols or for numbers.
RESIDUALS = {
    "vmap": lambda k, a, p, q: mapped(lambda x, y: np.sin(a[k] @ x) * (k + 1) - y, p[SEEN[k]], DATA[k]),
    "matrix product": lambda k, a, p, q: p[SEEN[k]] @ a[k].T + a[k, 0] - DATA[k],
    "columns": lambda k, a, p, q: (a[k] @ p[SEEN[k]].T + a[k, :, :1]).T[:, :2] - DATA[k][:, 1:],
    "stacked": lambda k, a, p, q: np.stack([p[SEEN[k], 0] * DATA[k][:, 1], a[k, 1, 1] - DATA[k][:, 0]], axis=1),
    "slices": lambda k, a, p, q: q[ENDS[k] - LENGTHS[k] : ENDS[k]][::-1] * a[k, 2] - DATA[k].astype(np.float32),
    "normalised": lambda k, a, p, q: (x := p[SEEN[k]] + a[k, 0]) / np.sqrt((x**2).sum(axis=1))[:, None] - DATA[k],
    "masked": lambda k, a, p, q: (p[SEEN[k]] @ a[k] - DATA[k])[DATA[k][:, 0] > -1],
    "differences": lambda k, a, p, q: (x := p[SEEN[k]] * a[k, 0])[1:] - x[:-1] * x[:0:-1] - DATA[k][1:],
    "two kinds": lambda k, a, p, q: np.concatenate([p[SEEN[k], 0] * a[k, 0, 0], DATA[k][:, 0] - a[k, 1, 1], q[k, :1]]),
    "ravelled": lambda k, a, p, q: (p[SEEN[k]] * a[k, 0] - DATA[k]).ravel(),
}
#: Here a row needs the others of its image.
JOINED = {
    "centred": lambda k, a, p, q: (x := p[SEEN[k]] * a[k, 0]) - x.mean(axis=0) - DATA[k],
    "running": lambda k, a, p, q: np.cumsum(p[SEEN[k]] * a[k, 0], axis=0) - DATA[k],
}


def robust(r):
    return 0.5 * np.log1p((r**2).sum(axis=tuple(range(1, r.ndim)))).sum()


#: In Caspar and in NumPy.
TOTALS = {
    "sum": (lambda rs: sum(map(cp.least_squares, rs)), lambda rs: sum(0.5 * (r**2).sum() for r in rs)),
    "concatenated": (
        lambda rs: cp.least_squares(cp.concatenate(rs), cp.Cauchy(1.0)),
        lambda rs: robust(np.concatenate(rs)),
    ),
    "weighted": (lambda rs: sum(-(k + 1) * (r**3).sum() / (k + 2) for k, r in enumerate(rs)),) * 2,
    "stacked": (lambda rs: np.stack([(r**2).mean() for r in rs if r.size]) @ np.sqrt([r.size for r in rs if r.size]),)
    * 2,
    "picked": (lambda rs: ((r := np.concatenate(rs))[np.arange(len(r))[::-1] % 3 > 0][5:] ** 2).sum(),) * 2,
}


@pytest.mark.parametrize("total", TOTALS)
@pytest.mark.parametrize("name", RESIDUALS | JOINED)
def test_values_and_slopes(name, total):
    def cost(which, *arrays):
        return TOTALS[total][which]([(RESIDUALS | JOINED)[name](k, *arrays) for k in range(len(LENGTHS))])

    symbols, ways = [cp.Symbol(x, value=v) for x, v in zip("apq", VALUES)], [RNG.normal(size=v.shape) for v in VALUES]
    e, moved = cost(0, *symbols), cost(1, *(v + 1e-30j * way for v, way in zip(VALUES, ways)))
    assert_allclose(cp.evaluate(e), moved.real, rtol=1e-10)
    if total == "concatenated":
        slope = sum(cp.Sum(e.jacobian(x).ravel() * way.ravel()) for x, way in zip(symbols, ways))
        assert_allclose(cp.evaluate(slope), moved.imag * 1e30, rtol=1e-10)
    if name in RESIDUALS and (name, total) != ("ravelled", "picked"):
        assert sum(len(stage.rules) for stage in stages(sources([Lowering().scalar(e)]))) <= 7


def test_a_group_with_no_rows_adds_nothing():
    a = cp.Symbol("a", value=np.eye(2))
    assert cp.evaluate(sum(cp.least_squares((np.ones((n, 2)) @ a).ravel()) for n in (3, 0))) == 3


def test_a_term_for_each_image_is_solved_by_elimination():
    a, p = cp.Symbol("a", value=np.zeros((len(LENGTHS), 3))), cp.Symbol("p", value=np.zeros((50, 3)))
    cost = sum(cp.least_squares(p[seen] - a[k] - data) for k, (seen, data) in enumerate(zip(SEEN, DATA)))
    solver = cp.Problem(cost + cp.least_squares(a)).compile(target="numpy", options={"linear_solver": "schur"})
    picks = np.hstack([-np.eye(len(LENGTHS)).repeat(LENGTHS, axis=0), np.eye(50)[np.concatenate(SEEN)]])
    matrix, right = np.vstack([picks, np.eye(len(LENGTHS), picks.shape[1])]), np.vstack([*DATA, 0 * a.value])
    assert len(solver._staged.method.system.p.layout.visits) <= 4
    assert_allclose(solver.solve(tol=1e-10).x, np.linalg.lstsq(matrix, right)[0].ravel(), atol=1e-7)
