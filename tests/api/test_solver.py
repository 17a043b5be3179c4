"""Steering a solve: starts, parameters, limits, callbacks and options; and that success is never reported wrongly."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import caspar as cp


def valley(**options):
    """Rosenbrock's problem, from its usual start."""
    x = cp.Symbol("x", value=[-1.2, 1], **options)
    return x, cp.Problem((x[0] - 1) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2)


def rosenbrock(x):
    return (x[0] - 1) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def endless(target):
    """A solver that takes far longer than any test: each step moves a little way along a narrow spiral."""
    x = cp.Symbol("x", value=[1, 0, 0])
    r = cp.stack([1e3 * (x[0] - cp.cos(x[2])), 1e3 * (x[1] - cp.sin(x[2])), 1e-2 * (x[2] - 1e7)])
    return cp.Problem(cp.least_squares(r)).compile(target=target)


def test_the_result_and_its_history(target):
    x, problem = valley()
    result = problem.solve(target=target)
    assert (result.success, result.status, result.method, result.target) == (True, "converged", "lm", target)
    assert_allclose(result.x, 1, atol=1e-12)
    assert_allclose(result[x[0] + 2 * x], 3)
    assert_array_equal(result["x"], result[x])
    assert_array_equal(x.value, [-1.2, 1])
    costs = result.history["cost"]
    assert len(costs) == result.nit + 1
    assert (costs[0], costs[-1]) == (result.initial_cost, result.cost)
    assert result.initial_cost == pytest.approx(24.2)
    assert (np.diff(costs) <= 0).all() and (np.diff(result.history["seconds"]) >= 0).all()
    assert set(result.seconds) == {"compile", "setup", "solve"} and result.memory_bytes > 0
    assert_array_equal(problem.solve(target=target).history["cost"], costs)


def test_limits_stop_at_the_last_accepted_point(target):
    _, problem = valley()
    solver = problem.compile(target=target)
    whole = solver.solve()
    for count in (0, 1, 5):
        result = solver.solve(max_iter=count)
        assert (result.status, result.nit, result.success) == ("max_iterations", count, False)
        assert result.cost == whole.history["cost"][count] == pytest.approx(rosenbrock(result.x))
        assert f"max_iter = {count}" in result.message
    assert solver.solve(max_iter=whole.nit).success
    assert solver.solve([1, 1], max_iter=0).success
    late = solver.solve(time_limit=0)
    assert (late.status, late.x.tolist()) == ("time_limit", [-1.2, 1])
    resumed = solver.solve(warm_start=result)
    assert resumed.initial_cost == pytest.approx(result.cost) and resumed.success


def test_callbacks(target):
    x, problem = valley()
    solver, steps = problem.compile(target=target), []
    whole = solver.solve(callback=steps.append)
    assert_array_equal(whole.history["cost"], solver.solve().history["cost"])
    assert [step.nit for step in steps] == list(range(1, whole.nit + 1))
    assert_allclose([step.cost for step in steps], [rosenbrock(step[x]) for step in steps], atol=1e-15)
    stopped = solver.solve(callback=lambda step: step.nit == 3)
    assert (stopped.status, stopped.nit) == ("cancelled", 3)
    assert_array_equal(stopped.x, steps[2][x])
    with pytest.raises(ZeroDivisionError):
        solver.solve(callback=lambda step: 1 / 0)
    assert_array_equal(solver.solve().x, whole.x)


def test_a_callback_cannot_disturb_its_own_solver():
    solver = valley()[1].compile(target="numpy")
    with pytest.raises(cp.ModelError, match="callback"):
        solver.solve(callback=lambda step: solver.solve([5, 5]))
    assert solver.solve().success


def test_time_limit_cancel_and_ctrl_c(target, ctrl_c_after):
    solver = endless(target)
    result = solver.solve(max_iter=10**9, time_limit=0.2)
    assert result.status == "time_limit" and 0.2 <= result.seconds["solve"] < 10
    assert len(result.history["cost"]) == result.nit + 1 and result.cost < result.initial_cost

    threading.Timer(0.2, solver.cancel).start()
    assert solver.solve(max_iter=10**9, time_limit=20).status == "cancelled"

    ctrl_c_after(0.2)
    with pytest.raises(KeyboardInterrupt):
        solver.solve(max_iter=10**9, time_limit=20)
    assert solver.solve(max_iter=3).status == "max_iterations"


def test_a_history_longer_than_the_trace():
    result = endless("cpu").solve(max_iter=2500)
    assert result.nit == 2500 == len(result.history["cost"]) - 1
    assert (np.diff(result.history["cost"]) <= 0).all()


def test_threads_may_share_a_solver():
    x, goal = cp.Symbol("x"), cp.Parameter("goal")
    solver, found = cp.Problem((cp.sinh(x) - goal) ** 2).compile(target="cpu"), {}
    threads = [
        threading.Thread(target=lambda k=k: found.update({k: solver.solve(params={goal: k})[x]})) for k in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_allclose([found[k] for k in range(8)], np.arcsinh(range(8)))


def test_verbose_prints_each_iteration(capsys):
    result = valley()[1].solve(target="numpy", verbose=True)
    printed = capsys.readouterr()
    rows = [line.split() for line in (printed.out + printed.err).splitlines()[1:] if line.strip()]
    assert_allclose([float(row[1]) for row in rows], result.history["cost"], rtol=1e-8)


def test_starts():
    a, b = cp.Symbol("a", (2, 2), value=7), cp.Symbol("b", lower=-1)
    objective = cp.Sum(a**2) + b**2
    solver = cp.Problem(objective).compile(target="numpy")
    for x0, expected in [
        (None, [7, 7, 7, 7, 0]),
        (range(5), [0, 1, 2, 3, 4]),
        ({b: -5}, [7, 7, 7, 7, -1]),
        ({"a": np.eye(2).T, b: np.float32(2)}, [1, 0, 0, 1, 2]),
    ]:
        assert_array_equal(solver.solve(x0, max_iter=0).x, expected)
    assert cp.Problem(objective, variables=[b, a]).solve(range(5), target="numpy", max_iter=0)[b] == 0
    for x0, message in [([1, 2], "5 numbers"), ({a: [1, 2]}, "shape"), ({"c": 1}, "Unknown key"), ("x", "real")]:
        with pytest.raises(cp.ModelError, match=message):
            solver.solve(x0)


@pytest.mark.parametrize("name", ["fixed", "lower", "upper"])
def test_limits_cannot_be_changed_behind_a_solver(name):
    with pytest.raises(cp.ModelError, match="when the Symbol is made"):
        setattr(cp.Symbol("x"), name, 1)


def test_symbols_that_are_not_variables_act_as_parameters():
    x, y = cp.Symbol("x"), cp.Symbol("y", value=3)
    solver = cp.Problem((x - y) ** 2 + y**2, variables=[x]).compile(target="numpy")
    assert_allclose([solver.solve().x, solver.solve(params={y: 4}).x], [[3], [4]])
    assert solver.solve().cost == 9
    with pytest.raises(cp.ModelError, match=r"'x'.*needs a value"):
        cp.Problem((x - y) ** 2, variables=[y]).compile()


def parameters_change(target, linear_solver):
    index, y, weight = cp.Parameter("index", (None,)), cp.Parameter("y", (None,)), cp.Parameter("weight", value=1)
    ceiling = cp.Parameter("ceiling", value=10)
    x = cp.Symbol("x", 40, upper=ceiling)
    objective = cp.Sum((x[index] - (y - y.sum() / 100)) ** 2) + weight * cp.Sum(x**2)
    solver = cp.Problem(objective).compile(target=target, options={"linear_solver": linear_solver})
    rng = np.random.default_rng(0)
    for rows, extra in [(50, {}), (50, {weight: 3}), (50, {ceiling: 0.1}), (0, {}), (1, {}), (200, {}), (200, {})]:
        i, values = rng.integers(40, size=rows), rng.normal(size=rows)
        result = solver.solve(params={index: i, "y": values, **extra}, tol=1e-9)
        mean = np.bincount(i, values - values.sum() / 100, 40) / (np.bincount(i, minlength=40) + extra.get(weight, 1))
        assert result.success
        assert_allclose(result.x, np.minimum(mean, extra.get(ceiling, 10)), atol=1e-8)
    index.value, y.value = [2], [100 / 0.99]
    assert_allclose(solver.solve().x, 10 * np.eye(40)[2])
    with pytest.raises(cp.ModelError, match="must be equal"):
        solver.solve(params={index: [1, 2]})


def test_parameters_change_between_solves(target):
    parameters_change(target, "auto")


@pytest.mark.parametrize("linear_solver", ["qr", "cholesky", "pcg", "schur"])
def test_parameters_change_with_each_linear_solver(linear_solver):
    parameters_change("numpy", linear_solver)


def test_tolerances():
    t = np.linspace(0, 1, 20)
    x = cp.Symbol("x", 2)
    cost = cp.Sum((cp.exp(x[0] * t) + x[1] - 5 * np.sin(9 * t)) ** 2)
    solver = cp.Problem(cost).compile(target="numpy")
    loose, tight, both = solver.solve(tol=1e-2), solver.solve(tol=1e-10), solver.solve(tol=1e-2, tol_grad=1e-7)
    assert loose.success and tight.success and both.success
    assert loose.nit < tight.nit and loose.optimality <= 1e-2
    assert np.abs(both[cost.grad(x)]).max() <= 1e-7 < np.abs(loose[cost.grad(x)]).max()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"thread": 2}}, "Did you mean 'threads'"),
        ({"options": {"threads": 0}}, "threads must be"),
        ({"options": {"block_size": 48}}, "multiple of 32"),
        ({"options": {"linear_solver": "cholesy"}}, "Did you mean 'cholesky'"),
        ({"options": {"linear_solver": "schur"}}, "schur"),
        ({"options": [1]}, "dictionary"),
        ({"target": "gpu"}, "cuda"),
        ({"dtype": int}, "float64"),
        ({"method": "newton"}, "lm"),
        ({"max_iter": -1}, "max_iter"),
        ({"max_iter": 2.5}, "max_iter"),
        ({"tol": float("nan")}, "tol"),
        ({"time_limit": "1"}, "time_limit"),
        ({"callback": 1}, "callback"),
        ({"warm_start": [1, 1]}, "x0"),
        ({"params": {"p": 1}}, "Unknown key"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(cp.ModelError, match=message) as error:
        valley()[1].solve(**{"target": "numpy"} | arguments)
    assert error.value.file == __file__


def test_memory_limit(target):
    x = cp.Symbol("x", 50_000)
    problem = cp.Problem(cp.least_squares(x - 1))
    with pytest.raises(cp.DeviceError, match="memory_limit"):
        problem.solve(target=target, options={"memory_limit": 100_000})
    result = problem.solve(target=target, options={"memory_limit": 10**8})
    assert result.success and 400_000 < result.memory_bytes <= 10**8


def test_names_never_reach_the_generated_code(target):
    x, p = cp.Symbol('*/ "; #error\n{0}'), cp.Parameter("int", value=2)
    assert_allclose(cp.Problem((x - p) ** 2).solve(target=target).x, [2])


LINEAR_SOLVERS = pytest.mark.parametrize("linear_solver", ["qr", "cholesky", "pcg"])
#: Residuals, the start, and the solution.
HARD_TO_JUDGE = {
    "tiny cost": (lambda x: 1e-30 * (x - [2, -1]), [0, 0], [2, -1]),
    "huge cost": (lambda x: 1e100 * (x - [2, -1]), [0, 0], [2, -1]),
    "mixed units": (lambda x: x * [1e-12, 1e12] - 1, [0, 0], [1e12, 1e-12]),
    "mixed weights": (lambda x: (x - [2, -1]) * [1e-9, 1e9], [0, 0], [2, -1]),
    "far start": (lambda x: x - [2, -1], [1e30, 1], [2, -1]),
    "large offset": (lambda x: cp.stack([x[0] - 1e9, cp.exp(x[1]) - 2]), [0, 0], [1e9, np.log(2)]),
    "large floor": (lambda x: cp.stack([x[0] - 1e4, x[0] + 1e4, x[1] ** 3 - 8]), [0, 1], [0, 2]),
    "zero cost": (lambda x: x**2 - 2, [1, 1], [2**0.5, 2**0.5]),
    "singular at the origin": (lambda x: x**2, [1, 1], [0, 0]),
    "steep start": (lambda x: cp.sinh(x - 1), [40, -40], [1, 1]),
    "domain": (lambda x: cp.log(x) + 5, [1, 10], np.exp([-5, -5])),
    "narrow valley": (lambda x: cp.stack([1e5 * (x[0] - x[1]), x[0] + x[1] - 2]), [5, 5], [1, 1]),
}


@LINEAR_SOLVERS
@pytest.mark.parametrize("name", HARD_TO_JUDGE)
def test_units_and_offsets_change_no_verdict(name, linear_solver):
    residuals, start, solution = HARD_TO_JUDGE[name]
    x = cp.Symbol("x", value=start)
    result = cp.Problem(cp.least_squares(residuals(x))).solve(target="numpy", options={"linear_solver": linear_solver})
    assert result.success, result.message
    assert_allclose(result.x, solution, rtol=1e-5, atol=0 if all(solution) else 1e-2)


@LINEAR_SOLVERS
@pytest.mark.parametrize(
    ("residuals", "start", "least"),
    [
        (lambda x: cp.stack([10 * abs(x[0] - x[1]) + 1, x[0] + x[1] - 9]), [1, 0], 0.5),  # a kink across the valley
        (lambda x: cp.where(x < 1, x - 3, x + 10), [0, 0], 4),  # a cliff
        (lambda x: cp.sqrt(x) - 1, [0, 0], 0),  # an infinite slope
        (lambda x: cp.sqrt(x) + 1, [1, 1], 1),  # the edge of a domain
        (lambda x: 1e200 * (x - 1), [0, 0], 0),  # a cost that overflows
    ],
)
def test_success_means_the_least_cost(residuals, start, least, linear_solver):
    x = cp.Symbol("x", value=start)
    result = cp.Problem(cp.least_squares(residuals(x))).solve(target="numpy", options={"linear_solver": linear_solver})
    assert not result.success or result.cost == pytest.approx(least)
    assert result.cost <= result.initial_cost
