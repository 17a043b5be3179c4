"""Solves inside PyTorch and JAX, and arrays that come from there."""

import copy
import pickle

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
    with pytest.raises(cp.ModelError, match="mask"):
        layer(np.ma.masked_less(POINTS, 0), 1, 1)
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


@pytest.fixture(scope="module")
def cubic():
    """q·x³ + x = p, entry by entry. At q = 1 and p = 2, 10 and 30, x is 1, 2 and 3."""
    p, q, x = cp.Parameter("p", 3), cp.Parameter("q", value=1.0), cp.Symbol("x", 3)
    return cp.Problem(cp.Sum(q * x**4 / 4 + x**2 / 2 - p * x)).compile(target="cpu"), p, q, x


ROOTS = np.array([[1.0, 2, 3], [2, 0, -1]])
SIDES, BY_P, BY_Q = ROOTS**3 + ROOTS, 1 / (3 * ROOTS**2 + 1), -(ROOTS**3) / (3 * ROOTS**2 + 1)


@pytest.fixture(params=["torch", "jax"])
def library(request):
    """The maker of layers, the module with grad, vmap and jacrev, and the maker of arrays."""
    if request.param == "torch":
        return caspar.torch.Layer, torch.func, lambda x: torch.tensor(x, dtype=torch.float64)
    jax = pytest.importorskip("jax")
    return pytest.importorskip("caspar.jax").layer, jax, jax.numpy.array


@pytest.mark.lowest
def test_transforms(cubic, library):
    (solver, p, q, x), (make, func, array) = cubic, library
    layer, sides, one = make(solver, [p, q], [x]), array(SIDES), array(1.0)
    gradient = func.grad(lambda p, q: layer(p, q)[0].sum(), (0, 1))
    for found, expected in [
        (func.vmap(layer, (1, None))(sides.T, one)[0], ROOTS),
        (func.vmap(func.vmap(layer, (0, None)), (None, 0))(sides, array([1.0] * 3))[0], [ROOTS] * 3),
        *zip(gradient(sides, one), (BY_P, BY_Q.sum())),
        *zip(func.vmap(gradient, (0, None))(sides, one), (BY_P, BY_Q.sum(1))),
        (func.grad(lambda q: func.vmap(layer, (0, None))(sides, q)[0].sum())(one), BY_Q.sum()),
        (func.jacrev(lambda p: layer(p, one)[0])(sides[0]), np.diag(BY_P[0])),
        (func.jacrev(lambda q: layer(sides, q)[0])(one), BY_Q),
    ]:
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.lowest
def test_second_derivatives_are_refused(cubic, library):
    (solver, p, _, x), (make, func, array) = cubic, library
    layer = make(solver, [p], [x])
    for second in (func.hessian, lambda f: func.jacrev(func.grad(f))):
        with pytest.raises(cp.CasparError, match="no second derivatives"):
            second(lambda p: layer(p)[0].sum())(array(SIDES[0]))
    with pytest.raises((cp.CasparError, TypeError), match=r"forward.mode"):
        func.jacfwd(layer)(array(SIDES[0]))


def test_the_old_vmap_of_torch_is_refused(cubic):
    solver, p, _, x = cubic
    layer = caspar.torch.Layer(solver, [p], [x])
    with pytest.raises(cp.CasparError, match=r"vectorize=True.*torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(lambda p: layer(p)[0], torch.tensor(SIDES[0]), vectorize=True)


def test_a_graph_of_the_gradient_fails_only_if_it_is_used(cubic):
    solver, p, _, x = cubic
    layer, (at,) = caspar.torch.Layer(solver, [p], [x]), tensors("cpu", SIDES[0])
    (gradient,) = torch.autograd.grad(layer(at)[0].sum(), at, create_graph=True)
    np.testing.assert_allclose(gradient.detach(), BY_P[0], atol=1e-7)
    with pytest.raises(cp.CasparError, match="no second derivatives"):
        (gradient + at).sum().backward()
    with pytest.raises(cp.CasparError, match="no second derivatives"):
        torch.autograd.functional.hessian(lambda p: layer(p)[0].sum(), at)


def test_a_failed_member_counts_only_if_it_is_in_the_loss(cubic, library):
    (solver, p, q, x), (make, func, array) = cubic, library
    layer, sides = make(solver, [p, q], [x]), array([SIDES[0].tolist(), [np.nan, 0, 0]])
    status = layer(sides, 1.0, return_status=True)[1]
    assert [list(cp.Status)[k] for k in status] == ["converged", "not_finite"]

    def gradients(members):
        return func.grad(lambda p, q: layer(p, q, return_status=True)[0][:members].sum(), (0, 1))(sides, array(1.0))

    for found, expected in zip(gradients(1), ([BY_P[0], [0, 0, 0]], BY_Q[0].sum())):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    with pytest.warns(cp.CasparWarning, match="depends on 1 of 2"):
        assert np.isnan(float(gradients(2)[1]))


def test_each_call_takes_a_start(library):
    (make, func, array), x, p = library, cp.Symbol("x"), cp.Parameter("p")
    layer = make(cp.Problem(cp.least_squares(x**2 - p)).compile(target="numpy"), [p], [x], x0=-5.0)
    four, starts = array(4.0), array([1.0, -1])
    assert float(layer(four)[0]) == pytest.approx(-2) and float(layer(four, x0={x: 1})[0]) == pytest.approx(2)
    np.testing.assert_allclose([layer(four, x0=x0)[0] for x0 in (starts, {"x": starts})], [[2, -2]] * 2, atol=1e-6)
    slopes = func.vmap(func.grad(lambda p, x0: layer(p, x0=x0)[0], (0, 1)), (None, 0))(four, starts)
    np.testing.assert_allclose(slopes, [[0.25, -0.25], [0, 0]], atol=1e-6)


def test_a_gradient_is_at_the_parameters_of_its_own_solve(cubic, library):
    (solver, p, q, x), (make, func, array) = cubic, library
    layer = make(solver, [p], [x])
    pullback = func.vjp(layer, array(SIDES[0]))
    np.testing.assert_allclose(pullback[0][0], ROOTS[0], atol=1e-5)
    q.value = 5.0
    found = np.asarray(pullback[1]((array([1.0] * 3),))[0])
    q.value = 1.0
    np.testing.assert_allclose(found, BY_P[0], atol=1e-5)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.lowest
def test_torch_compile(cubic, backend):
    solver, p, q, x = cubic
    layer = caspar.torch.Layer(solver, [p, q], [x])

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def loss(p, q):
        roots, status = layer(p, q, x0=p / 10, return_status=True)
        return roots.sum() + status.sum()

    loss(*(given := tensors("cpu", SIDES, 1.0))).backward()
    np.testing.assert_allclose([*given[0].grad.ravel(), given[1].grad], [*BY_P.ravel(), BY_Q.sum()], atol=1e-7)


def test_a_copy_of_a_layer_outlives_it(cubic):
    solver, p, _, x = cubic
    for copied in (copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))):
        np.testing.assert_allclose(copied(caspar.torch.Layer(solver, [p], [x]))(SIDES[0])[0], ROOTS[0], atol=1e-7)


@pytest.fixture(scope="module", params=["admm", "interior-point"])
def threshold(request):
    x, p, penalty = cp.Symbol("x", 2), cp.Parameter("p", 2), cp.Parameter("penalty")
    solver = cp.Problem(cp.least_squares(x - p) + penalty * cp.Sum(abs(x))).compile("cpu", method=request.param)
    return solver, [p, penalty], [x]


def test_a_soft_threshold_by_its_input_and_its_penalty(threshold, library):
    make, transforms, array = library
    layer, points = make(*threshold), np.array([[3, 0.5], [-2, -4], [0, 0.2]])
    for given in (points, points[0]):
        by_p, by_penalty = transforms.grad(lambda *own: layer(*own)[0].sum(), (0, 1))(array(given), array(1.0))
        np.testing.assert_allclose(by_p, abs(given) > 1, atol=1e-5)
        np.testing.assert_allclose(by_penalty, -np.sign(given[abs(given) > 1]).sum(), atol=1e-5)


def test_a_tie_is_an_error_only_for_members_in_the_loss(threshold):
    layer, (at, penalty) = caspar.torch.Layer(*threshold), tensors("cpu", [[3.0, 0], [2, 2], [1, 2]], 1.0)
    layer(at, penalty)[0][:2].sum().backward()
    np.testing.assert_allclose(at.grad, [[1, 0], [1, 1], [0, 0]], atol=1e-5)
    with pytest.raises(cp.CasparError, match=r"member 2.*abs\(x\)"):
        layer(at, penalty)[0][1:].sum().backward()
