"""Users' own C, tables and networks inside formulas, against SciPy and PyTorch."""

import pickle

import numpy as np
import pytest
from scipy import ndimage, special

import caspar as cp

SOURCE = """
#include <math.h>
static const double weights[2] = {1, 0.5};  // a table
__device__ inline double add(double a, double b) { return a + b; }
double wave(double x, double k) { return add(j0(k * x), weights[1] * x); }
double by_x(double x, double k) { return -k * j1(k * x) + weights[1]; }
double by_k(double x, double k) { return -x * j1(k * x); }
"""


def test_a_custom_kernel(target):
    wave, k, t = cp.CustomKernel("wave", SOURCE, ["by_x", "by_k"]), cp.Symbol("k", value=1.1), np.linspace(0, 3, 40)
    problem = cp.Problem(cp.least_squares(wave(t, k) - special.j0(1.3 * t) - t / 2))
    assert problem.verify_gradient(target=target).passed and "wave(t, k)" in str(problem.objective)
    for method in ("lm", "interior-point")[: 1 if target == "numpy" else 2]:
        assert pickle.loads(pickle.dumps(problem)).solve(target=target, method=method).x == pytest.approx(1.3)


def test_a_wrong_custom_kernel_is_caught():
    x = cp.Symbol("x", 2, value=[0.5, 2])
    assert not cp.Problem(cp.CustomKernel("wave", SOURCE, ["by_k", "by_x"])(x[0], x[1])).verify_gradient().passed
    with pytest.raises(cp.ModelError, match="no derivative"):
        cp.Problem(cp.CustomKernel("wave", SOURCE)(x[0], x[1])).solve()
    with pytest.raises(cp.ModelError, match="define by_z"):
        cp.CustomKernel("wave", SOURCE, ["by_x", "by_z"])
    with pytest.raises(cp.CompileError, match="f does not build"):
        cp.evaluate(cp.CustomKernel("f", "double f(double x) { return x +; }")(x))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_interpolation_agrees_with_scipy(target, rank):
    rng = np.random.default_rng(rank)
    grid, points = (
        cp.Parameter("grid", value=rng.normal(size=(5, 1, 7)[-rank:] if rank == 3 else (5, 7)[:rank])),
        cp.Symbol("points", (rank, 50)),
    )
    at = rng.uniform(-1, 7, points.shape)
    values = cp.interpolate(grid, *points)
    found, slopes = cp.function([points], [values, values.sum().grad(points)], target=target)(at)

    def theirs(at):
        return ndimage.map_coordinates(grid.value, at, order=1, mode="nearest")

    np.testing.assert_allclose(found, theirs(at), atol=1e-12)
    np.testing.assert_allclose(
        slopes, [(theirs(at + d[:, None]) - theirs(at)) / 1e-7 for d in 1e-7 * np.eye(rank)], atol=1e-6
    )


def test_cubic_is_exact_for_quadratics_and_passes_on_nan():
    y, x = np.mgrid[:6, :8]
    at = np.random.default_rng(0).uniform(1, 4, (2, 9))
    found = cp.evaluate(cp.interpolate(np.stack([x * y + y**2, 2 * x], -1), *at, method="cubic"))
    np.testing.assert_allclose(found, np.stack([at[0] * at[1] + at[0] ** 2, 2 * at[1]], -1))
    edges = cp.evaluate(cp.interpolate(2.0 * np.arange(5), [-3, 0.25, 3.5, 9, np.nan], method="cubic"))
    np.testing.assert_allclose(edges, [0, 0.5, 7, 8, np.nan])


@pytest.mark.parametrize("method", ["lm", "trust-region", "interior-point"])
def test_solving_for_coordinates_for_a_grid_and_for_both(method):
    table, wanted = cp.Parameter("table", value=np.arange(10.0) ** 2), np.linspace(1, 60, 200)
    x = cp.Symbol("x", 200, value=4.5, lower=0.5, upper=8.5)
    result = cp.Problem(cp.least_squares(cp.interpolate(table, x, method="cubic") - wanted)).solve(method=method)
    np.testing.assert_allclose(result[x], np.sqrt(wanted), rtol=1e-6)
    np.testing.assert_allclose(result.sensitivity(x[50], table).sum(), -0.5 / wanted[50] ** 0.5, rtol=1e-5)
    grid, at, shift = cp.Symbol("grid", 4), np.linspace(0, 3, 13), cp.Symbol("shift", value=1.2, lower=1.1, upper=1.9)
    fit = cp.least_squares(cp.interpolate(grid, at) - np.interp(at, range(4), [1, 3, 4, 9]))
    both = cp.Problem(fit + (cp.interpolate(grid, shift) - 3.5) ** 2).solve(method=method)
    np.testing.assert_allclose(both.x, [1, 3, 4, 9, 1.5], atol=1e-5)


@pytest.fixture
def torch():
    (torch := pytest.importorskip("torch")).manual_seed(0)
    return torch


def assert_same_network(torch, ours, module, n, target="numpy"):
    x, at = cp.Symbol("x", n), torch.randn(3, n, dtype=torch.float64)
    total = (ours(x) ** 2).sum()
    found = cp.function([x], [ours(x).jacobian(x), total.hessian(x)], target=target)(at[0])
    np.testing.assert_allclose(cp.evaluate(ours(at)), module(at).detach(), atol=1e-7)
    np.testing.assert_allclose(found[0], torch.func.jacrev(lambda x: module(x[None])[0])(at[0]).detach(), atol=1e-7)
    hessian = torch.autograd.functional.hessian(lambda x: (module(x[None]) ** 2).sum(), at[0])
    np.testing.assert_allclose(found[1], hessian, atol=1e-7)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_wide_network(torch, target):
    nn = torch.nn
    module = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 40), nn.GELU(), nn.Linear(40, 2)).double()
    assert_same_network(torch, ours := cp.NNModel(module), module, 5, target)
    x = cp.Symbol("x", 5)
    solver = cp.Problem(x @ x, [ours(x)[0] == 0.3]).compile(target=target)
    for _ in range(2):
        assert module(torch.tensor(solver.solve().x))[0].item() == pytest.approx(0.3)
        module[4].bias.data += 0.1
        ours.load(module)


def test_activations_and_a_module_with_its_own_forward(torch, tmp_path):
    nn = torch.nn

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            kinds = nn.ELU(0.5), nn.SiLU(), nn.LeakyReLU(0.2), nn.Softplus(), nn.LayerNorm(4), nn.BatchNorm1d(4)
            self.inner, self.gain = nn.Sequential(nn.Linear(3, 4), *kinds, nn.Linear(4, 3)), nn.Parameter(torch.rand(3))

        def forward(self, x):
            return torch.cat([x + self.gain * torch.sigmoid(self.inner(x)), nn.functional.relu(x).tanh()], dim=1)

    module = Residual().double().eval()
    assert_same_network(torch, cp.NNModel(module), module, 3)
    with pytest.raises(cp.ModelError, match="'1' is a Conv1d"):
        cp.NNModel(nn.Sequential(nn.Linear(2, 2), nn.Conv1d(1, 1, 1)))
    pytest.importorskip("onnx")
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(module, torch.zeros(1, 3).double(), tmp_path / "net.onnx", dynamo=False)
        torch.onnx.export(nn.Conv1d(1, 1, 1), torch.zeros(1, 1, 3), tmp_path / "conv.onnx", dynamo=False)
    assert_same_network(torch, cp.NNModel(tmp_path / "net.onnx"), module, 3)
    with pytest.raises(cp.FormatError, match="is a Conv"):
        cp.NNModel(tmp_path / "conv.onnx")
