"""PyTorch's functions on expressions, against the same calls on tensors."""

import subprocess
import sys

import numpy as np
import pytest

import caspar as cp

torch = pytest.importorskip("torch")
F = torch.nn.functional

VALUE = np.random.default_rng(0).uniform(0.1, 0.9, (3, 3)) + np.diag([0.05, 0, 0.05])
T = torch.tensor(np.random.default_rng(1).normal(size=(3, 3)), requires_grad=True)

UNARY = """
    sin cos tan asin acos atan arcsin sinh cosh tanh asinh atanh exp exp2 expm1 log log2 log10 log1p sqrt rsqrt square
    reciprocal erf sigmoid abs sign floor ceil round neg deg2rad clone zeros_like ones_like ravel flatten t diag
    diagonal trace det inverse sum prod mean var std max min amax amin norm diff squeeze
"""
BINARY = (
    "add sub mul div remainder floor_divide atan2 hypot logaddexp minimum maximum max lt ge eq ne matmul mm inner cross"
)
CALLS = """
    T * x; x * T; T + x; x - T; T - x; T / x; x / T; abs(T) ** x; x ** T; T @ x; x @ T; T % x; T // x; T < x; T >= x
    x > T; T == x; (T > 0) & (x > 0.5); (x > 0.5) | (T > 0); T[0, 0] * x; x[torch.tensor([2, 0])]; x[T > 0]
    T.float() * x; x * T.bfloat16(); torch.pow(x, 2); torch.pow(2, x); torch.add(x, T, alpha=2)
    torch.sum(x, dim=0); torch.sum(x, 1, True); torch.sum(x, axis=0); torch.mean(x, dim=[0, 1], keepdim=True)
    torch.var(x, 0); torch.std(x, dim=1, correction=0); torch.var(x, False); torch.amax(x, 1); torch.cumsum(x, 0)
    torch.cumprod(x, dim=1); torch.logsumexp(x, 0); torch.logsumexp(x, dim=1, keepdim=True); torch.softmax(x, 1)
    F.softmax(x, dim=0); F.log_softmax(x, dim=-1); torch.relu(x - 0.5); F.relu(x - 0.5); F.leaky_relu(x - 0.5)
    F.softplus(x); F.softplus(50 * x, beta=2); torch.special.expit(x); F.linear(x, T, T[0]); torch.nn.Tanh()(x)
    torch.clamp(x, 0.3, 0.6); torch.clamp(x, min=0.5); torch.clip(x, max=T); torch.where(x > 0.5, x, T)
    torch.where(T > 0, x, 0.0); torch.stack([x, T]); torch.stack((x, x), dim=-1); torch.cat([T, x], 1)
    torch.vstack([x, x[0]]); torch.reshape(x, (1, 9)); torch.transpose(x[None], 0, 2); torch.permute(x[None], (2, 0, 1))
    torch.unsqueeze(x, 1); torch.squeeze(x[None], 1); torch.flatten(x[None], 1); torch.flip(x, [0]); torch.roll(x, 1, 0)
    torch.tile(x, (2, 1)); torch.repeat_interleave(x, 2, dim=0); torch.index_select(x, 1, torch.tensor([1, 1]))
    torch.dot(x[0], T[0]); torch.outer(x[0], x[1]); torch.mv(T, x[0]); torch.linalg.cross(x, T); torch.norm(x, 1)
    torch.norm(x, dim=0); torch.linalg.norm(x); torch.linalg.norm(x, ord=1, dim=1, keepdim=True); torch.linalg.det(x)
    torch.linalg.vector_norm(x, np.inf); torch.linalg.inv(x); torch.linalg.solve(x, T); torch.linalg.solve(T, x[0])
    torch.linalg.solve(torch.stack([x, T]), T[:2]); torch.linalg.cholesky(x @ x.T + T @ T.T)
    torch.logdet(x @ x.T + T @ T.T); torch.sub(T, x, alpha=3)
"""


@pytest.mark.filterwarnings("ignore:Using torch.cross")
@pytest.mark.parametrize(
    "call",
    [f"torch.{name}(x)" for name in UNARY.split()]
    + [f"torch.{name}(T, x)" for name in BINARY.split()]
    + [call.strip() for line in CALLS.strip().splitlines() for call in line.split(";")],
)
@pytest.mark.lowest
def test_same_values(call):
    e = eval(call, globals() | {"x": cp.Symbol("x", value=VALUE)})
    expected = eval(call, globals() | {"x": torch.tensor(VALUE)}).detach().numpy()
    assert isinstance(e, cp.Expr) and e.shape == expected.shape
    assert np.allclose(cp.evaluate(e), expected, rtol=1e-9, atol=0)


def test_same_gradient():
    def f(x):
        return torch.sum(torch.relu(T @ x) + torch.relu(x - VALUE[0, 0]) + F.softplus(torch.cos(x)))

    x, tensor = cp.Symbol("x", value=VALUE), torch.tensor(VALUE, requires_grad=True)
    assert np.allclose(cp.evaluate(f(x).grad(x)), torch.autograd.grad(f(tensor), tensor)[0])


def test_a_tensor_is_copied():
    tensor, x = torch.ones(2, dtype=torch.float64), cp.Symbol("x", value=[1, 2])
    left, right = tensor * x, x * tensor
    tensor += 1
    assert cp.evaluate(left + right).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torch.linalg.svd(x), "torch.linalg.svd does not work"),
        (lambda x: torch.sort(x), "torch.sort does not work"),
        (lambda x: torch.max(x, dim=0), "Use torch.amax"),
        (lambda x: torch.min(x, 1), "Use torch.amin"),
        (lambda x: torch.cos(x, out=torch.zeros(3, 3)), "torch.cos cannot store"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), "torch.div of an expression takes only"),
        (lambda x: torch.sum(x, dtype=torch.int32), "torch.sum of an expression takes only"),
        (lambda x: torch.linalg.norm(x, 2), "ord=2"),
    ],
)
def test_what_is_not_supported_is_named(call, message):
    with pytest.raises(cp.SymbolicValueError, match=message):
        call(cp.Symbol("x", (3, 3)))


def test_errors_point_at_the_users_line():
    with pytest.raises(cp.ModelError) as error:
        F.softmax(cp.Symbol("x", 3), dim=2)
    assert error.value.file == __file__


def test_caspar_does_not_import_torch():
    code = "import sys, caspar; caspar.Symbol('x', 2)[[0]] * [1]; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
