"""A batch's members are single solves: on every target, for every method, and whatever their neighbours do."""

import pickle
import threading

import numpy as np
import pytest

import caspar as cp
from examples import foot_forces, quadrotor, smile_fitting

COMPILED = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def line():
    x, a, b = cp.Symbol("x"), cp.Parameter("a"), cp.Parameter("b")
    return cp.Problem(cp.least_squares(cp.stack([a * x - b]))), x


def valley():
    """Rosenbrock's function, with a minimum and a bound that are parameters."""
    centre, top = cp.Parameter("centre"), cp.Parameter("top", value=10.0)
    x = cp.Symbol("x", 2, upper=top)
    return cp.Problem((x[0] - centre) ** 2 + 10 * (x[1] - x[0] ** 2) ** 2), x


def assert_agree(solver, batch, starts=None, atol=1e-6, **varying):
    for k, member in enumerate(batch):
        alone = solver.solve(None if starts is None else starts[k], params={p: v[k] for p, v in varying.items()})
        assert member.status == alone.status == batch.status[k]
        np.testing.assert_allclose(batch.x[k], alone.x, atol=atol)
        np.testing.assert_allclose(batch.cost[k], alone.cost, rtol=1e-6, atol=1e-9)


def test_one_bad_member_harms_no_other(target):
    problem, x = line()
    result = problem.compile(target=target).solve_batch(params={"a": [2, 0, np.nan, 4], "b": [6, 1, 1, 2]})
    assert result.status.tolist() == ["converged", "converged", "not_finite", "converged"]
    assert result.success.tolist() == [True, True, False, True]
    np.testing.assert_allclose(result[x], [3, 0, 0, 0.5])
    assert "Member 2" in result.message and "'a' has nan" in result.message


@pytest.mark.parametrize("method", ["lm", "lbfgs", "trust-region", "interior-point"])
@pytest.mark.parametrize("target", ["numpy", *COMPILED])
def test_members_agree_with_single_solves(target, method):
    solver = valley()[0].compile(target=target, method=method)
    varying = {"centre": [1.0, -0.5, 2.0], "top": [10, 10, 1.5]}
    starts = np.array([[0, 0], [1, 1], [-1, 3.0]])
    batch = solver.solve_batch(starts, params=varying)
    assert batch.success.all()
    np.testing.assert_allclose(batch.x[:2], [[1, 1], [-0.5, 0.25]], atol=1e-5)
    assert_agree(solver, batch, starts, **varying)


@pytest.mark.parametrize("block_size", [None, 32, 128])
@pytest.mark.parametrize("method", ["lm", "lbfgs", "trust-region", "interior-point"])
@pytest.mark.cuda
def test_a_thread_a_warp_and_a_block_agree(method, block_size):
    problem, (_, quotes) = smile_fitting.model()[0], smile_fitting.market(3000)
    ours = problem.compile("cuda", method=method, options={"block_size": block_size}).solve_batch(
        params={"quotes": quotes}
    )
    theirs = problem.compile("cpu", method="lm").solve_batch(params={"quotes": quotes})
    assert ours.success.mean() > 0.98
    elsewhere = ours.success & ~np.isclose(ours.cost, theirs.cost, rtol=1e-3, atol=0)
    assert elsewhere.sum() <= 3 and (ours.x[elsewhere, 1] == 0).all()  # a flat smile is a local minimum too


@pytest.mark.parametrize("target", ["nvrtc", *COMPILED], indirect=True)
def test_foot_forces_with_lifted_feet(target):
    (problem, forces), params = foot_forces.model(), foot_forces.demands(2 if target == "numpy" else 3000)
    result = problem.compile(target=target).solve_batch(params=params)
    assert result.success.all() and result.nit.mean() < 22
    assert (foot_forces.gaps(result[forces], **params) / np.maximum(result.cost, 1)).max() < 1e-6
    assert foot_forces.violations(result[forces], params["contact"]).max() < 1e-7
    np.testing.assert_array_equal(result.multiplier("friction")[1], result.member(1).multiplier("friction"))


@pytest.mark.parametrize("target", COMPILED)
def test_quadrotors(target):
    problem, *_ = quadrotor.on_arrays(20, cp.Parameter("goal", 3))
    solver, goals = problem.compile(target=target), quadrotor.GOAL + np.array([[0, 0, 0], [1, -1, 0.5], [-1, 0, 1]])
    assert_agree(solver, solver.solve_batch(params={"goal": goals}), atol=1e-3, goal=goals)


@pytest.mark.parametrize("target", COMPILED)
def test_rotations(target):
    rng, rotation, seen = np.random.default_rng(0), cp.SO3.symbol("rotation"), cp.Parameter("seen", (5, 3))
    points, angles = rng.normal(size=(5, 3)), rng.normal(0, 0.5, (6, 3))
    matrices = cp.evaluate(cp.SO3.exp(angles).matrix())
    solver = cp.Problem(cp.least_squares(rotation @ points - seen)).compile(target=target)
    result = solver.solve_batch(params={seen: points @ matrices.transpose(0, 2, 1)})
    np.testing.assert_allclose(result[rotation.log()], angles, atol=1e-8)


@pytest.mark.parametrize("target", COMPILED)
def test_multi_start_leaves_a_saddle_and_finds_the_best(target):
    x = cp.Symbol("x", 2)
    solver = cp.Problem((x[0] ** 2 - 1) ** 2 + x[1] ** 2 + 0.1 * cp.maximum(x[0], 0) ** 4).compile(target=target)
    result = solver.solve_batch([[2.0, 1], [0, 0], [-2, 1]])
    assert result.success.all() and abs(result.x[1, 0]) > 0.9
    np.testing.assert_allclose(result.best().x, [-1, 0], atol=1e-6)


@pytest.mark.parametrize("target", COMPILED)
def test_chunks_history_and_warm_starts(target):
    problem, (_, quotes) = smile_fitting.model()[0], smile_fitting.market(20_000)
    solver, seen = problem.compile(target=target), []
    whole = solver.solve_batch(params={"quotes": quotes})
    assert not whole.history and whole.x.shape == (20_000, 5)
    tight = solver.solve_batch(params={"quotes": quotes}, options={"memory_limit": 2_000_000})
    assert tight.memory_bytes <= 2_000_000 < whole.memory_bytes
    np.testing.assert_array_equal(tight.x, whole.x)
    few = solver.solve_batch(params={"quotes": quotes[:40]}, history=True, callback=lambda part: seen.append(len(part)))
    assert sum(seen) == 40 and len(seen) > 1
    np.testing.assert_array_equal(few.history.cost[np.arange(40), few.nit], few.cost)
    assert solver.solve_batch(params={"quotes": quotes}, warm_start=whole).nit.mean() < 0.5


def test_a_member_depends_on_neither_its_place_nor_its_neighbours_nor_the_threads():
    problem, (_, quotes) = smile_fitting.model()[0], smile_fitting.market(301)
    solver, order = problem.compile(target="cpu"), np.random.default_rng(0).permutation(3 * len(quotes))
    clean = solver.solve_batch(params={"quotes": quotes}, history=True)
    assert_agree(solver, solver.solve_batch(params={"quotes": quotes[:9]}), quotes=quotes)
    theirs = [smile_fitting.fit_by_scipy(row, gtol=1e-14).cost for row in quotes[:9]]
    np.testing.assert_allclose(clean.cost[:9], theirs, rtol=1e-6)
    mixed, places = np.vstack([quotes, quotes * np.nan, quotes * -1e150])[order], np.argsort(order)[: len(quotes)]
    for threads in (1, 3):
        result = solver.solve_batch(params={"quotes": mixed}, history=True, options={"threads": threads})
        np.testing.assert_array_equal(result.x[places], clean.x)
        np.testing.assert_array_equal(result.history.cost[places, : clean.nit.max() + 1], clean.history.cost)


def test_terms_of_several_lengths_with_a_fixed_unknown_and_a_free_gauge():
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 40)
    p, y = cp.Symbol("p", value=[1.0, 1, 1, 0.5], fixed=[False, False, False, True]), cp.Parameter("y", 40)
    cost = cp.least_squares((p[0] + p[1]) * t**2 + p[2] ** 3 * t + p[3] - y) + cp.least_squares(p[2] - y[:2])
    solver, rows = cp.Problem(cost).compile(target="cpu"), rng.normal(2, 0.1, (6, 40))
    batch, alone = solver.solve_batch(params={y: rows}), [solver.solve(params={y: row}) for row in rows]
    assert batch.success.all() and (batch.x[:, 3] == 0.5).all()
    np.testing.assert_allclose(batch.cost, [result.cost for result in alone], rtol=1e-8)


@pytest.mark.parametrize("target", COMPILED)
def test_a_stop_reaches_every_member(target):
    x = cp.Symbol("x", 2)
    solver = cp.Problem(cp.exp(x[0]) + (x[1] - 1) ** 2).compile(target=target, method="lbfgs")
    starts = np.ones((100, 2))
    assert set(solver.solve_batch(starts, time_limit=0).status) == {"time_limit"}
    assert set(solver.solve_batch(starts, max_iter=1).status) == {"max_iterations"}

    def cancel(part):
        (thread := threading.Thread(target=solver.cancel)).start()
        thread.join()

    result = solver.solve_batch(starts, callback=cancel)
    assert result.status[-1] == "cancelled" != result.status[0]
    np.testing.assert_array_equal(result.x[-1], [1, 1])


def test_indices_that_vary_are_set_up_for_each_member():
    x, index = cp.Symbol("x", 3), cp.Parameter("index", value=[0, 1])
    solver = cp.Problem(cp.Sum((x[index] - 2) ** 2) + cp.Sum(x**2)).compile()
    np.testing.assert_allclose(solver.solve_batch(params={index: [[0, 1], [2, 2]]}).x, [[1, 1, 0], [0, 0, 4 / 3]])


def test_a_member_with_crossed_bounds_is_infeasible():
    low = cp.Parameter("low")
    x = cp.Symbol("x", lower=low, upper=1)
    result = cp.Problem((x + 1) ** 2).compile().solve_batch(params={low: [0, 2, np.nan]})
    assert result.status.tolist() == ["converged", "infeasible", "not_finite"]


def test_shapes_are_checked():
    solver = line()[0].compile()
    assert solver.solve_batch(params={"a": np.zeros(0), "b": 1}).x.shape == (0, 1)
    with pytest.raises(cp.ModelError, match="'a' has 2, 'b' has 3"):
        solver.solve_batch(params={"a": [1, 2], "b": [1, 2, 3]})
    with pytest.raises(cp.ModelError, match="Nothing varies"):
        solver.solve_batch(params={"a": 1, "b": 1})
    with pytest.raises(cp.ModelError, match="'a' has shape"):
        solver.solve_batch(params={"a": np.ones((2, 2)), "b": 1})


def test_a_control_loop_sets_nothing_up_again():
    solver, params = (
        foot_forces.model()[0].compile(target="cpu"),
        {"wrench": [0, 0, 200, 0, 0, 0], "contact": [0, 1, 1, 1]},
    )
    last = first = solver.solve(params=params)
    space = solver._executable.setup.binding.space
    for k in range(20):
        last = solver.solve(params=params | {"wrench": [0.3 * k, 0, 200, 0, 0, 0]}, warm_start=last)
        assert last.success and last.nit < first.nit
    assert solver._executable.setup.binding.space is space and last.memory_bytes == first.memory_bytes


@pytest.mark.parametrize("method", ["lm", "interior-point"])
def test_repeated_solves_give_what_a_first_one_gives(method):
    problem, x = valley()
    busy, last = problem.compile(target="cpu", method=method), None
    calls = [{"params": {"centre": 2}}, {"params": {"centre": 2.1, "top": 1}}, {"params": {"centre": np.nan}}]
    for call in [*calls, calls[0] | {"max_iter": 2}, calls[1] | {"x0": [1, 1]}, calls[1], calls[0]]:
        for earlier in (None, last):
            ours = busy.solve(**call, warm_start=earlier)
            theirs = problem.compile(target="cpu", method=method).solve(**call, warm_start=earlier)
            assert (ours.status, ours.nit, ours.message) == (theirs.status, theirs.nit, theirs.message)
            np.testing.assert_array_equal([*ours[x], *ours.history.cost], [*theirs[x], *theirs.history.cost])
        last = ours
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(last))[x], last.x)
    with pytest.raises(cp.ModelError, match="Did you mean 'centre'"):
        busy.solve(params={"centre": 1, "center": 1})
