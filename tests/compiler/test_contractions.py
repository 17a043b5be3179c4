"""Products that run as matrix statements, and large stages that are fused, against NumPy."""

import numpy as np
import pytest

import caspar as cp

rng = np.random.default_rng(0)
SHAPES = {"a": (70, 90), "b": (90, 80), "c": (80, 90), "d": (90,), "few": (90, 10), "tall": (400, 90)}
SHAPES |= {"s": (5, 40, 50), "t": (5, 50, 36), "u": (70, 80)}
VALUES = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
PRODUCTS = {
    "plain": lambda a, b, **_: a @ b,
    "transposed": lambda a, c, **_: (a @ c.T).T,
    "slices": lambda a, b, **_: a[3:, 1:] @ b[:-1, 2:-2] + a[3:, ::2] @ b[::-2, 4:],
    "fused": lambda a, b, d, u, **_: np.tanh((np.sin(a) * d) @ (b / 3) - u),
    "symmetric": lambda a, d, **_: (a * d) @ a.T + a @ a.T,
    "few columns": lambda tall, few, **_: (tall @ few).T @ tall,
    "batched": lambda s, t, **_: s @ t,
    "many loops": lambda s, t, **_: np.einsum("bik,ckj->bicj", s, t) + np.einsum("bik,bkj->ij", s, t)[:, None],
    "scaled": lambda a, b, u, **_: (-2 * u[:, :, None] * a[:, None, :] * b.T).sum(-1),
    "short sums": lambda tall, few, **_: np.sin(tall[:, :10] @ few.T - tall) * (tall[:, 3:9] @ few[:, :6].T > 0),
    "double sum": lambda a, c, u, **_: (a[:, None, :] * c * u[:, :, None]).sum((1, 2)),
    "columns": lambda tall, **_: np.exp(tall[:, 0]) @ tall + (tall**2).sum(0),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_values(name, target):
    symbols = {name: cp.Symbol(name, value=value) for name, value in VALUES.items()}
    f = cp.function([], PRODUCTS[name](**symbols), target=target)
    np.testing.assert_allclose(f(), PRODUCTS[name](**VALUES), atol=1e-10)
    np.testing.assert_allclose(cp.evaluate(PRODUCTS[name](**symbols)), PRODUCTS[name](**VALUES), atol=1e-10)
    assert name == "columns" or any(x.name == "packed" for x in f._program.buffers) or f._module.code.routines


def test_large_products_go_to_the_library_with_no_copies():
    a, b = cp.Parameter("a", (None, 300)), cp.Parameter("b", (300, 200))
    f, values = cp.function([a, b], a @ b, target="cpu"), rng.normal(size=(2, 300, 300))
    for rows in (0, 1, 300):
        np.testing.assert_allclose(f(values[0, :rows], values[1, :, :200]), values[0, :rows] @ values[1, :, :200])
    values[0] += 1
    np.testing.assert_allclose(f(values[0], values[1, :, :200]), values[0] @ values[1, :, :200])
    np.testing.assert_allclose(
        cp.evaluate(a @ b, {a: values[0], b: values[1, :, :200]}), f(values[0], values[1, :, :200])
    )
    assert [x.name for x in f._module.code.routines] == ["gemm"] and f._module.code.kernel_count == 0


def test_derivatives_of_a_network(target):
    x, w1, w2 = rng.normal(size=(300, 40)), rng.normal(size=(40, 50)) / 6, rng.normal(size=(50, 10))
    first, second = cp.Symbol("first", value=w1), cp.Symbol("second", value=w2)
    cost = cp.Sum(cp.sin(cp.tanh(x @ first) @ second))
    found = cp.function([], [cost.grad(first), cost.grad(second)], target=target)()
    hidden = np.tanh(x @ w1)
    pull = np.cos(hidden @ w2)
    np.testing.assert_allclose(found[0], x.T @ (pull @ w2.T * (1 - hidden**2)), atol=1e-10)
    np.testing.assert_allclose(found[1], hidden.T @ pull, atol=1e-10)


def test_a_hessian_product_of_a_factorisation(target):
    m, (u, v, du, dv) = rng.normal(size=(150, 150)), rng.normal(size=(4, 150, 6))
    a, b = cp.Symbol("a", value=u), cp.Symbol("b", value=v)
    cost = 0.5 * cp.Sum((a @ b.T - m) ** 2)
    found = cp.function([], (cp.Sum(cost.grad(a) * du) + cp.Sum(cost.grad(b) * dv)).grad(a), target=target)()
    np.testing.assert_allclose(found, (du @ v.T + u @ dv.T) @ v + (u @ v.T - m) @ dv, atol=1e-9)


def test_rows_that_are_masked_out_may_hold_anything(target):
    x, kept = rng.normal(size=(200, 40)), rng.random((200, 1)) < 0.9
    w = cp.Symbol("w", value=rng.normal(size=(40, 50)))
    cost = cp.Sum(cp.where(kept, np.where(kept, x, np.nan) @ w, 0) ** 2)
    found = cp.function([], cost.grad(w), target=target)()
    np.testing.assert_allclose(found, 2 * (x * kept).T @ x @ w.value, atol=1e-9)


def test_a_jacobian_stores_none_of_its_links(target, hidden=40):
    x, p = rng.normal(size=(100, 35)), cp.Symbol("p", value=rng.normal(size=36 * hidden + 1) / 6)
    first, second = p[: 35 * hidden].reshape(35, hidden), p[35 * hidden : -1]
    f = cp.function([], cp.sin(cp.tanh(x @ first) @ second + p[-1]).jacobian(p), target=target)
    w1, w2 = p.value[: 35 * hidden].reshape(35, hidden), p.value[35 * hidden : -1]
    h = np.tanh(x @ w1)
    inner = np.hstack([(x[:, :, None] * (w2 * (1 - h**2))[:, None]).reshape(100, -1), h, np.ones((100, 1))])
    np.testing.assert_allclose(f(), np.cos(h @ w2 + p.value[-1])[:, None] * inner, atol=1e-10)
    assert f._setup.binding.space.memory.peak < 4 * inner.nbytes


def random_step(rng, shape, unknown):
    """Another matrix from one of this shape. `unknown` gives a new matrix of unknowns."""
    (m, n), width = shape, rng.choice([5, 33, 36])
    right, left, mask = rng.normal(size=(n, width)) / 5, rng.normal(size=(width, m)) / 5, rng.random(shape) < 0.7
    steps = [
        lambda x: x @ right,
        lambda x: left @ x,
        lambda x: x @ unknown(n, width),
        lambda x: unknown(width, m) @ x / 3,
        lambda x: x.T @ np.cos(x) / 9,
        lambda x: x @ x.T / 9,
        lambda x: x.T,
        lambda x: x[::-1, 1:],
        lambda x: x[1:] - x[:-1],
        lambda x: x.reshape(n, m),
        lambda x: np.tanh(x + unknown(1, n)) * np.exp(unknown(m, 1)),
        lambda x: np.where(mask, x, 0) - x.mean(0),
        lambda x: np.concatenate([x, 2 * x[:3]]),
        lambda x: x[rng.permutation(m)],
        lambda x: x * x.sum(1)[:, None] / 9,
    ]
    return steps[rng.integers(len(steps))]


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_against_the_plain_rules(seed, patch_compiler):
    for name in ("fusion.LARGE", "kernels.LARGE", "contractions.LEAST_WORK"):
        patch_compiler(f"caspar.compiler.codegen.{name}", 100)
    rng = np.random.default_rng(seed)
    p = cp.Symbol("p", value=rng.normal(size=1400) / 4)

    def unknown(m, n):
        return (
            p[(start := rng.integers(max(1400 - m * n, 1))) : start + m * n].reshape(m, n)
            if m * n < 1400
            else 0 * p[0] + np.eye(m, n)
        )

    x = unknown(34, 35)
    for _ in range(4):
        x = random_step(rng, x.shape, unknown)(x)
    gradient = cp.Sum(np.sin(x)).grad(p)
    outputs = [x, gradient, (gradient @ rng.normal(size=1400)).grad(p)]
    for found, e in zip(cp.function([], outputs, target="numpy")(), outputs):
        np.testing.assert_allclose(found, expected := cp.evaluate(e), atol=1e-11 * abs(expected).max())
