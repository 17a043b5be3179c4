"""Problems whose unknowns and rows change from one solve to the next."""

import gc
import pickle

import numpy as np
import pytest
import slam
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import caspar as cp
from caspar.backends.memory import Memory
from caspar.solvers import build


@pytest.fixture(scope="module")
def model():
    return slam.Model()


@pytest.fixture
def solver(model):
    return cp.Problem(model.cost).compile(target="cpu")


def assert_is_minimum(result, params):
    """By the residuals in plain NumPy."""
    poses, marks = result["poses"], result["marks"]
    r, jacobian = slam.residuals(poses, marks, params), slam.jacobian(poses, marks, params)
    free = np.r_[np.repeat(~np.asarray(params["held"], bool), 3), np.ones(marks.size, bool)]
    assert result.success and result.cost == pytest.approx(r @ r / 2, rel=1e-11, abs=1e-18)
    assert np.sum((jacobian[:, free] @ np.linalg.lstsq(jacobian[:, free], r)[0]) ** 2) <= 1e-9 * (r @ r) + 1e-18


def test_it_grows_from_one_row_and_compiles_nothing(model, target, monkeypatch):
    solver, interpreted = cp.Problem(model.cost).compile(target=target), target == "numpy"
    monkeypatch.setattr(build.ModelKey, "__init__", None)
    world, last = slam.World(80, 3), None
    graph = world.edges(np.r_[np.arange(79), np.arange(60)], np.r_[np.arange(1, 80), np.arange(20, 80)])
    sightings = world.sightings(np.arange(1, 80), np.arange(79) % 3)
    for n in (1, 2, 3) if interpreted else (1, 2, 3, 4, 21, 22, 64, 65, 80):
        params = {name: x[graph["j"] < n] for name, x in graph.items()} | {"held": np.arange(n) == 0}
        params |= {name: x[: n - 1] for name, x in sightings.items()}
        last = solver.solve(world.start(n, min(n - 1, 3)), params=params, warm_start=last)
        assert last[model.poses].shape == (n, 3) and last.linear_solver == "ldlt"
        assert_is_minimum(last, params)
    expected = np.linalg.inv((jacobian := slam.jacobian(last["poses"], last["marks"], params)[:, 3:]).T @ jacobian)
    newest = slice(3 * n - 6, 3 * n - 3)
    assert_allclose(last.covariance(model.poses[-1]), expected[newest, newest], rtol=1e-5, atol=1e-10)
    assert_allclose(last.covariance(model.poses, diagonal=True)[-1], expected[newest, newest], rtol=1e-5, atol=1e-10)


def edit(world, params, start, rng):
    """Add, change or remove some rows or unknowns."""
    n, marks, m = len(start["poses"]), len(start["marks"]), len(params["i"])
    edges, sightings = ("i", "j", "z"), ("seer", "seen", "sighting")

    def append(new):
        params.update({name: np.concatenate([params[name], x]) for name, x in new.items()})

    def keep(names, mask):
        params.update({name: params[name][mask] for name in names})

    match rng.integers(9):
        case 0 | 1 if n < len(world.poses) - 8:
            new = np.arange(n, n + rng.integers(1, 8))
            start["poses"] = np.r_[start["poses"], world.poses[new]]
            append(world.edges(new - 1, new) | {"held": np.zeros(len(new), bool)})
        case 2:
            append(world.edges(*rng.integers(n, size=(2, rng.integers(1, 4)))))  # some join a pose to itself
        case 3 if marks < len(world.marks):
            start["marks"] = world.marks[: marks + 1]
            append(world.sightings(rng.integers(n, size=3), [marks, *rng.integers(marks + 1, size=2)]))
        case 4:
            params["z"][rng.integers(m)] += 0.02 * rng.normal(size=3)  # in place
        case 5:
            keep(edges, (params["j"] == params["i"] + 1) | (rng.random(m) < 0.8))
        case 6 if n > 5:
            n -= rng.integers(1, 3)
            start["poses"], params["held"] = start["poses"][:n], params["held"][:n]
            keep(edges, np.maximum(params["i"], params["j"]) < n)
            keep(sightings, params["seer"] < n)
        case 7:
            params["held"] = (np.arange(n) == 0) | (rng.random(n) < 0.05)
        case 8:
            start["poses"][rng.integers(1, n)] += 0.01


@pytest.mark.parametrize("seed", range(3))
def test_after_random_edits_it_agrees_with_a_fresh_solver(model, solver, seed):
    world, rng, last = slam.World(300, 12, seed), np.random.default_rng(seed), None
    n = [5, 40, 120][seed]
    params = world.edges(np.arange(n - 1), np.arange(1, n)) | world.sightings([], []) | {"held": np.arange(n) == 0}
    start = world.start(n, 0)
    for turn in range(120):
        edit(world, params, start, rng)
        capped = rng.random() < 0.7
        last = solver.solve(start, params=params, warm_start=last, max_iter=1 if capped else None)
        r = slam.residuals(last["poses"], last["marks"], params)
        assert last.cost == pytest.approx(r @ r / 2, rel=1e-11, abs=1e-18) and last.cost <= last.initial_cost
        if not capped and turn % 2 == 0:
            fresh = cp.Problem(model.cost).compile(target="cpu").solve(start, params=params)
            assert last.success and fresh.success and last.cost == pytest.approx(fresh.cost, rel=1e-9, abs=1e-18)
            assert_allclose(last.x, fresh.x, atol=1e-5)
        start = {name: last[name] for name in start}
    assert_is_minimum(solver.solve(start, params=params, warm_start=last), params)


def test_a_capped_step_moves_only_what_matters_and_more_of_them_converge(model, solver):
    world = slam.World(600, 0)
    params = world.edges(np.r_[np.arange(599), np.arange(598)], np.r_[np.arange(1, 600), np.arange(2, 600)])
    params |= world.sightings([], []) | {"held": np.arange(600) == 0}
    before = solver.solve(world.start(), params=params)
    params["z"][-1] += 0.2
    last = solver.solve(params=params, warm_start=before, max_iter=1)
    assert 0 < (last["poses"] != before["poses"]).any(1).sum() < 30 and last.status == "max_iterations"
    best = cp.Problem(model.cost).compile(target="cpu").solve({"poses": last["poses"], "marks": []}, params=params)
    assert best.cost < last.cost < 1.001 * best.cost
    for _ in range(8):
        last = solver.solve(params=params, warm_start=last, max_iter=1)
    assert last.success and last.cost == pytest.approx(best.cost, rel=1e-9)


@pytest.fixture(scope="module")
def track():
    x, y, w = cp.Symbol("x", (None,)), cp.Parameter("y", (None,)), cp.Parameter("w", value=1.0)
    return x, cp.Problem(cp.least_squares(w * (x - y)) + cp.least_squares(10 * cp.diff(x)))


def test_an_old_outlier_holds_no_new_unknown_still(track):
    (x, problem), y = track, np.random.default_rng(0).normal(size=2050)
    y[100], solver = 1e4, problem.compile(target="cpu")
    last = solver.solve({x: np.zeros(2000)}, params={"y": y[:2000]})
    for n in range(2001, 2051):
        last = solver.solve({x: np.r_[last[x], last[x][-1]]}, params={"y": y[:n]}, warm_start=last, max_iter=1)
        steps = 10 * np.diff(np.eye(300), axis=0)  # what is older has no say
        inverse = np.linalg.inv(np.eye(300) + steps.T @ steps)[-1]
        assert abs(last[x][-1] - inverse @ y[n - 300 : n]) < 0.1 * inverse[-1] ** 0.5


def test_a_refusal_for_memory_leaves_it_usable(track):
    solver = track[1].compile(target="cpu", options={"memory_limit": 1_000_000})
    with pytest.raises(cp.CasparError, match="memory_limit"):
        solver.solve({"x": np.zeros(100_000)}, params={"y": np.ones(100_000)})
    result = solver.solve({"x": np.zeros(5)}, params={"y": np.ones(5)})
    assert_allclose(result.x, 1)
    assert pickle.loads(pickle.dumps(result)).covariance(track[0][-1]) == pytest.approx(result.covariance(track[0][4]))


def test_a_prior_too_weak_for_the_normal_equations_is_left_to_qr(track):
    y = np.random.default_rng(0).normal(size=10)
    result = track[1].solve({"x": np.full(10, 5.0)}, params={"y": y, "w": 1e-8}, target="cpu")
    assert result.success and result.x == pytest.approx(y.mean(), abs=1e-4)


def test_a_capped_step_that_overshoots_is_shortened():
    x, y = cp.Symbol("x", (None,)), cp.Parameter("y", (None,))
    solver, last = cp.Problem(cp.least_squares(cp.asinh(x) - y)).compile(target="cpu"), None
    for _ in range(12):
        before, last = (
            last,
            solver.solve(None if last else {x: [50.0, -80.0]}, params={y: [0.5, 0.1]}, warm_start=last, max_iter=1),
        )
        assert last.success or last.cost < (before.cost if before else last.initial_cost)
    assert_allclose(last[x], np.sinh([0.5, 0.1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda start, params: params["j"].__setitem__(-1, 30), "Index 30 in row 33 of 'j' is out of range"),
        (lambda start, params: start.update(marks=start["marks"][:2]), "Index 2 in row 2 of 'seen' is out of range"),
        (lambda start, params: params.update(i=params["i"] + 0.5), "not a whole number"),
        (lambda start, params: params.update(z=params["z"][1:]), "Row counts .* must be equal"),
        (lambda start, params: params.update(held=params["held"][:1]), r"`fixed` of 'poses' has shape \(1, 1\)"),
        (lambda start, params: params.update(held=np.arange(30)), "must be booleans"),
        (lambda start, params: start.pop("marks"), "'marks' has no start"),
        (lambda start, params: start["poses"].__setitem__(29, np.nan), "Row 29 of 'poses' has no start"),
        (lambda start, params: start.update(poses=start["poses"][:, :2]), r"has shape \(None, 3\)"),
    ],
)
def test_bad_input_raises_and_leaves_the_solver_usable(solver, change, message):
    world = slam.World(30, 3)
    start, params = world.start(), world.graph(closures=5)
    first = solver.solve(start, params=params)
    bad = [{name: x.copy() for name, x in own.items()} for own in (start, params)]
    change(*bad)
    for _ in range(2):
        with pytest.raises(cp.ModelError, match=message):
            solver.solve(bad[0], params=bad[1])
    assert solver.solve(start, params=params).cost == pytest.approx(first.cost, rel=1e-12)


def test_a_result_keeps_its_own_values(model, solver):
    world = slam.World(12, 2)
    start, params = world.start(), world.graph(closures=4)
    first, z = solver.solve(start, params=params), params["z"].copy()
    covariance = first.covariance([model.poses[5], model.marks[1]])
    params["z"][3] += 0.1
    longer = {name: np.concatenate([params[name], x]) for name, x in world.edges([0], [5]).items()}
    assert solver.solve(start, params=params | longer).cost != first.cost
    assert_array_equal(first["z"], z)
    assert first[model.cost] == pytest.approx(first.cost, rel=1e-12)
    assert_allclose(first.covariance([model.poses[5], model.marks[1]]), covariance, rtol=1e-9)
    assert_array_equal(first[model.poses[-2]], first["poses"][-2])
    assert_array_equal(first[model.marks[::-1, 1]], first["marks"][::-1, 1])
    with pytest.raises(cp.ModelError, match="out of range"):
        first[model.poses[12]]


def test_memory_stays_flat_while_rows_are_replaced(solver):
    world, peaks, last = slam.World(30, 3), [], None
    for _ in range(300):
        last = solver.solve(world.start(), params=world.graph(closures=8), warm_start=last, max_iter=1)
        peaks.append(last.memory_bytes)
    gc.collect()
    live = len(Memory.live)
    assert peaks[100] == peaks[-1] and solver.solve(world.start(), params=world.graph()).success
    assert len(Memory.live) == live


class Smoother:
    """A series under a robust loss, with slices, a mean, a look-up table, bounds and an unknown of fixed size."""

    def __init__(self, n=None):
        self.y, self.top = cp.Parameter("y", (None,)), cp.Parameter("top", (None,))
        self.table = cp.Parameter("table", value=np.linspace(0, 10, 11) ** 1.1)
        self.x, self.drift = cp.Symbol("x", (n,), lower=0.5, upper=self.top), cp.Symbol("drift", value=0.0)
        read = cp.interpolate(self.table, self.x, method="cubic")
        self.cost = cp.least_squares(read - self.y, loss=cp.SoftL1(0.5)) + cp.least_squares(self.x[-1] - self.y.mean())
        self.cost += cp.least_squares(3 * (self.x[1:] - self.x[:-1] - self.drift)) + cp.Sum(self.y**2) / 7


def test_counts_and_shared_data_reach_old_rows():
    model, rng = Smoother(), np.random.default_rng(0)
    solver, y = cp.Problem(model.cost).compile(target="cpu"), 3 + 3 * np.sin(np.arange(60) / 5) + rng.normal(size=60)
    assert "kept from one solve to the next" in solver.explain()
    sized = Smoother(40)
    plain = cp.Problem(sized.cost).compile(target="cpu", options={"linear_solver": "qr"})
    for n, table, top in [
        (39, 1.1, 4.0),
        (40, 1.1, 4.0),
        (40, 0.9, 4.0),
        (40, 0.9, 3.5),
        (55, 0.9, 3.5),
        (40, 0.9, 3.5),
    ]:
        params = {"y": y[:n], "top": np.full(n, top), "table": np.linspace(0, 10, 11) ** table}
        result = solver.solve({"x": np.full(n, 9.0)}, params=params)
        assert result.success and result["x"].max() == top and result[model.cost] == pytest.approx(result.cost)
        if n == 40:
            expected = plain.solve({"x": np.full(n, 9.0)}, params=params)
            assert result.cost == pytest.approx(expected.cost, rel=1e-9)
            assert_allclose(result.covariance("drift"), expected.covariance("drift"), rtol=1e-4)
    assert_allclose(result.multiplier(model.x), expected.multiplier(sized.x), atol=1e-5)
    assert "41 in the latest solve" in solver.explain()


def test_a_saddle_is_no_success():
    x = cp.Symbol("x", (None, 2))
    solver = cp.Problem(cp.least_squares(x[:, 0] * x[:, 1] - 1)).compile(target="cpu")
    for n in (1, 3):
        result = solver.solve(np.zeros((n, 2)))
        assert result.success and result.cost < 1e-20


def test_a_new_row_at_its_maximum_is_no_success():
    angle, goal = cp.Symbol("angle", (None,)), cp.Parameter("goal", (None, 2))
    solver = cp.Problem(cp.least_squares(cp.stack([cp.cos(angle), cp.sin(angle)], -1) - goal)).compile(target="cpu")
    first = solver.solve([1.0], params={goal: [[2, 0]]})
    for warm_start in (first, None):
        result = solver.solve([*first.x, 0.0], params={goal: [[2, 0], [-0.5, 0]]}, warm_start=warm_start)
        assert result.success and result.cost == pytest.approx(0.625)


def test_other_problems_are_compiled_for_each_size():
    x, y = cp.Symbol("x", (None,)), cp.Parameter("y", (None,))
    rising = x[1:] >= x[:-1]
    problem = cp.Problem(cp.least_squares(x - y), [rising, x >= 0])
    solver, values, last, seen = problem.compile(target="numpy"), np.array([-1.0, 3, 2, 5, 4, 4.2]), None, []
    for n in (3, 6):
        last = solver.solve(
            np.ones(n), params={y: values[:n]}, warm_start=last, callback=lambda s: seen.append(s[x[-1]])
        )
        expected = optimize.isotonic_regression(values[:n]).x.clip(0)
        assert last.success and seen[-1] == last[x][-1]
        assert_allclose(last[x], expected, atol=1e-6)
    assert_allclose(last[x[1:] - x[:-1]], np.diff(expected), atol=1e-6)
    assert_allclose(last.multiplier(rising), [0, -0.5, 0, -0.6, -0.2], atol=1e-6)
    assert "compiled for each size, as it has constraints" in solver.explain()
    batch = solver.solve_batch(np.ones((2, 3)), params={y: [[1, 3, 2], [3, 2, 1]]})
    assert_allclose(batch[x], [[1, 2.5, 2.5], [2, 2, 2]], atol=1e-6)
    assert_allclose(batch[x[1:].sum()], [5, 4], atol=1e-6)
    assert not problem.check(np.ones(3), params={y: values[:3]})


def test_it_is_saved_and_pickled(model, solver, tmp_path):
    world = slam.World(8, 2)
    start, params = world.start(), world.graph(closures=2)
    result = solver.solve(start, params=params)
    solver.save(tmp_path / "slam.caspar")
    for copy in (cp.load(tmp_path / "slam.caspar"), pickle.loads(pickle.dumps(solver))):
        assert_array_equal(copy.solve(start, params=params).x, result.x)
    assert_array_equal(pickle.loads(pickle.dumps(result))[model.poses[1:].translation], result["poses"][1:, :2])
    with pytest.raises(cp.ModelError, match="An export has fixed sizes"):
        solver.export(tmp_path / "export")


@pytest.mark.parametrize("method", ["lm", "lbfgs", "interior-point"])
def test_fixed_entries_may_be_a_parameter(method):
    held = cp.Parameter("held", 4, value=[True, False, False, False])
    x = cp.Symbol("x", value=[5.0, 6, 7, 8], fixed=held)
    solver = cp.Problem(cp.least_squares(cp.diff(x) - 2) + 1e-3 * cp.least_squares(x)).compile(
        target="numpy", method=method
    )
    matrix, start = np.r_[np.diff(np.eye(4), axis=0), 1e-3**0.5 * np.eye(4)], x.value
    for mask in np.array([[1, 0, 0, 0], [0, 0, 1, 1]], bool):
        result, expected = solver.solve(params={held: mask}), start.copy()
        expected[~mask] = np.linalg.lstsq(
            matrix[:, ~mask], np.r_[2, 2, 2, np.zeros(4)] - matrix[:, mask] @ start[mask]
        )[0]
        assert_allclose(result[x], expected, atol=1e-5)
        assert_allclose(
            result.covariance(x)[np.ix_(~mask, ~mask)], np.linalg.inv(matrix[:, ~mask].T @ matrix[:, ~mask])
        )
    assert_array_equal(solver.solve_batch(params={held: np.eye(4)})[x].diagonal(), start)
