"""The optional libraries, each on its own, so that these also run where PyTorch is missing."""

import numpy as np
import pytest

import caspar as cp

pytestmark = pytest.mark.lowest


@pytest.fixture(scope="module")
def root():
    p, x = cp.Parameter("p"), cp.Symbol("x", value=1.0)
    return cp.Problem((x**2 - p) ** 2).compile(target="cpu"), p, x


def test_jax(root):
    jax, (solver, p, x) = pytest.importorskip("jax"), root
    layer = pytest.importorskip("caspar.jax").layer(solver, [p], [x])
    np.testing.assert_allclose(
        jax.jit(jax.vmap(jax.grad(lambda p: layer(p)[0])))(np.array([4.0, 25])), [0.25, 0.1], 1e-5
    )


def test_dask(root):
    distributed, (solver, p, x) = pytest.importorskip("distributed"), root
    with distributed.Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        np.testing.assert_allclose(solver.solve_batch(params={p: [4, 25]}, executor=client)[x], [2, 5])


def test_onnx(tmp_path):
    onnx = pytest.importorskip("onnx")
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 2])] for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Elu", ["x"], ["y"], alpha=2.0)], "g", *ends)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), tmp_path / "m.onnx")
    np.testing.assert_allclose(cp.evaluate(cp.NNModel(tmp_path / "m.onnx")([-1.0, 3])), [2 * np.expm1(-1), 3])


def test_zig(monkeypatch):
    pytest.importorskip("ziglang")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")  # hides the system's compilers
    x = cp.Symbol("x", value=np.zeros(20))
    result = cp.Problem(cp.least_squares(cp.exp(x) - 2)).solve(target="cpu")
    np.testing.assert_allclose(result[x], np.log(2), 1e-6)


@pytest.mark.parametrize("target", ["nvrtc"], indirect=True)
def test_nvrtc(target):
    x, goal = cp.Symbol("x", value=np.zeros(20)), cp.Parameter("goal", value=2.0)
    solver = cp.Problem(cp.least_squares(cp.exp(x) - goal)).compile(target=target)
    np.testing.assert_allclose(solver.solve()[x], np.log(2), 1e-6)
    np.testing.assert_allclose(solver.solve_batch(params={goal: [2, 3]})[x][:, 0], np.log([2, 3]), 1e-6)
