"""Stencils with no tables, and factorising on the host."""

import numpy as np
import pytest

import caspar as cp
from examples import quadrotor


@pytest.mark.parametrize("layout", ["interleaved", "apart"])
@pytest.mark.parametrize("target", ["cpu", "nvrtc", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_a_stencil_agrees_with_a_factorisation(target, layout):
    rng, shape = np.random.default_rng(0), (34, 37)
    both = cp.Symbol("both", (*shape, 2), lower=-0.4)
    u, v = (both[..., 0], both[..., 1]) if layout == "interleaved" else (cp.Symbol(name, shape) for name in "uv")
    rows = [
        u + cp.sin(v[::-1]) / 3 - rng.normal(size=shape),
        v - rng.normal(size=shape),
        cp.diff(u, axis=0) * (1 + v[1:] / 9),
    ]
    rows += [u[::2, 2:] - 2 * u[::2, 1:-1] + u[::2, :-2], u[3, 4] - 1]
    problem = cp.Problem(sum(map(cp.least_squares, rows)))
    solver = problem.compile(target=target, options={"linear_solver": "pcg"})
    ours = solver.solve(max_iter=2 if target == "numpy" else None)
    theirs = problem.solve(target="cpu", options={"linear_solver": "ldlt"})
    assert ours.success or target == "numpy"
    assert ours.cost == pytest.approx(theirs.cost, rel=0.05 if target == "numpy" else 1e-6)
    assert "int *RESTRICT" not in solver.source()  # no table


@pytest.mark.parametrize("target", ["numpy", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_factorising_on_the_cpu(target):
    x = cp.Symbol("x", 200)
    chain = cp.Problem(cp.least_squares(cp.diff(x)) + cp.least_squares(cp.exp(x) - np.linspace(1, 2, 200)))
    for problem in (chain, quadrotor.on_arrays(4 if target == "numpy" else 100)[0]):
        solver = problem.compile(target=target, options={"factorize_on": "cpu"})
        ours, theirs = solver.solve(), problem.solve(target="cpu")
        assert ours.success and ours.cost == pytest.approx(theirs.cost, rel=1e-7)
        assert "to the host for each factorisation" in solver.explain()
