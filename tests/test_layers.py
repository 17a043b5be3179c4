"""Solves inside PyTorch and JAX, and arrays that come from there."""

import numpy as np
import pytest

import caspar as cp

torch = pytest.importorskip("torch")
import caspar.torch  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
POINTS = np.array([[0.9, 0.7, -0.4], [0.1, 0.3, 0.2], [2, -1, 0.5]])


def projection(target):
    """Onto a simplex, within a ball and under a cap."""
    point, radius, cap = cp.Parameter("point", 3), cp.Parameter("radius"), cp.Parameter("cap")
    x = cp.Symbol("x", 3, lower=0, upper=cap)
    problem = cp.Problem(cp.Sum((x - point) ** 2), [x.sum() == 1, cp.norm(x - 0.1) <= radius])
    return problem.compile(target=target), [point, radius, cap], x


def tensors(device, *values, dtype=torch.float64):
    return [torch.tensor(value, dtype=dtype, device=device, requires_grad=True) for value in values]


@pytest.mark.parametrize("points", [POINTS[0], POINTS], ids=["one", "batch"])
@pytest.mark.parametrize("device", DEVICES)
def test_gradcheck(device, points):
    solver, inputs, x = projection(device)
    layer = caspar.torch.Layer(solver, inputs=inputs, outputs=[x])
    assert torch.autograd.gradcheck(layer, tensors(device, points, 0.55, 0.58))


def test_expressions_and_poses_as_outputs_in_float32():
    rotation, seen = cp.SO3.symbol("rotation"), cp.Parameter("seen", (3, 3))
    cost = cp.Sum((rotation @ np.eye(3) - seen) ** 2)
    layer = caspar.torch.Layer(cp.Problem(cost).compile(), ["seen"], [rotation, cost])
    assert torch.autograd.gradcheck(layer, tensors("cpu", np.eye(3) + POINTS / 5))
    (single,) = tensors("cpu", np.eye(3) + POINTS / 5, dtype=torch.float32)
    layer(single)[1].backward()
    assert single.grad.dtype == torch.float32 and single.grad.abs().sum() > 0


def test_a_layer_says_what_is_wrong():
    solver, inputs, x = projection("cpu")
    layer = caspar.torch.Layer(solver, inputs, x)
    with pytest.raises(cp.ModelError, match="one array for each of 'point', 'radius', 'cap'"):
        layer(torch.zeros(3))
    with pytest.warns(cp.CasparWarning, match="1 of 2 members"):
        layer(*tensors("cpu", POINTS[0], [0.01, 1], 1))


def transfers(call):
    """The bytes of each copy between the host and a GPU, whichever library made it."""
    import json
    import tempfile

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        with open(file.name) as trace:
            events = json.load(trace)["traceEvents"]
    return [e["args"]["bytes"] for e in events if e.get("cat") == "gpu_memcpy" and "DtoD" not in e["name"]]


@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.cuda
def test_nothing_large_goes_through_the_host(batch):
    n = 3 if batch else 300_000
    x, point = cp.Symbol("x", n, lower=0), cp.Parameter("point", n)
    layer = caspar.torch.Layer(cp.Problem(cp.Sum((x - point) ** 2)).compile(target="cuda"), [point], [x])
    points = torch.randn((100_000, n) if batch else n, dtype=torch.float64, device="cuda", requires_grad=True)

    def step():
        layer(points)[0].sum().backward()

    step()
    assert max(transfers(lambda: points.detach().cpu())) == 2_400_000
    assert 0 < sum(transfers(step)) < 24_000
    assert torch.allclose(points.grad, 2 * (points > 0).double())


@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
@pytest.mark.cuda
def test_results_go_back_as_they_came(library):
    import cupy

    make = {"torch": lambda x: torch.tensor(x, device="cuda"), "cupy": cupy.array}.get(library)
    make = make or pytest.importorskip("jax.numpy").array
    x, point = cp.Symbol("x", 3, lower=0), cp.Parameter("point", 3)
    problem, points = cp.Problem(cp.Sum((x - point) ** 2)), make(POINTS)
    solver = problem.compile(target="cuda")
    for result in (solver.solve(params={point: points[2]}), problem.compile().solve_batch(params={point: points})):
        assert type(result[x]) is type(result.x) is type(result.sensitivity(x, point)) is type(points)
        np.testing.assert_allclose(np.reshape(result[x].tolist(), (-1, 3))[-1], [2, 0, 0.5], atol=1e-6)
    np.testing.assert_allclose(problem.solve(params={point: points[2]}, target="cpu").x, [2, 0, 0.5], atol=1e-6)
    doubled = cp.function([point], 2 * point, target="cuda")(points[0])
    assert type(doubled) is type(points)
    np.testing.assert_allclose(doubled.tolist(), 2 * POINTS[0], rtol=1e-6)


@pytest.mark.cuda
def test_on_a_stream_that_is_busy():
    x, point = cp.Symbol("x", 3), cp.Parameter("point", 3)
    solver = cp.Problem(cp.Sum((x - point) ** 2)).compile(target="cuda")
    for k in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            for solve, shape in ((solver.solve_batch, (1000, 3)), (solver.solve, (3,))):
                points = torch.zeros(shape, dtype=torch.float64, device="cuda")
                torch.cuda._sleep(200_000_000)
                points += k + 1
                assert torch.allclose(solve(params={point: points})[x], points)


@pytest.mark.parametrize("device", DEVICES)
def test_jax_under_jit_vmap_and_grad(device):
    jax = pytest.importorskip("jax")
    import caspar.jax

    solver, inputs, x = projection(device)
    ours, theirs = caspar.jax.layer(solver, inputs, [x]), caspar.torch.Layer(solver, inputs, [x])
    weights, given = np.array([1.0, -2, 0.5]), tensors("cpu", POINTS, 0.55, 0.58)
    (theirs(*given)[0] ** 2 @ torch.tensor(weights)).sum().backward()

    def loss(*values):
        return (ours(*values)[0] ** 2 @ weights).sum()

    with jax.default_device(jax.devices("cpu" if device == "cpu" else "gpu")[0]):
        whole = jax.jit(jax.grad(loss, (0, 1, 2)))(POINTS, 0.55, 0.58)
        rows = jax.vmap(jax.grad(loss, (0, 1, 2)), (0, None, None))(POINTS, 0.55, 0.58)
        one = jax.jacrev(lambda point: ours(point, 0.55, 0.58)[0])(POINTS[1])
    for found, each, expected in zip(whole, (rows[0], rows[1].sum(), rows[2].sum()), given):
        np.testing.assert_allclose([found, each], [expected.grad] * 2, atol=1e-5)
    np.testing.assert_allclose(one, np.eye(3) - 1 / 3, atol=1e-5)
