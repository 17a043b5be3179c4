"""Solvers pickle, and a batch that is spread over workers gives the answer of one process."""

import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import caspar as cp
from examples import foot_forces


@pytest.fixture(scope="module")
def batch():
    solver, params = foot_forces.model()[0].compile(target="cpu"), foot_forces.demands(6000)
    return solver, params, solver.solve_batch(params=params)


def assert_same(ours, theirs):
    np.testing.assert_array_equal(ours.x, theirs.x)
    np.testing.assert_array_equal(ours.status, theirs.status)
    np.testing.assert_array_equal(ours.multiplier("friction"), theirs.multiplier("friction"))


def test_solvers_and_results_pickle():
    pose, goal = cp.SE3.symbol("pose"), cp.Parameter("goal", (None, 3))
    circle = cp.Manifold(2, 1, lambda x, d: cp.cos(d[0]) * x + cp.sin(d[0]) * cp.stack([-x[1], x[0]]))
    ray, deep = cp.Symbol("ray", value=[1, 0], manifold=circle), (y := cp.Symbol("y", value=1.0))
    for _ in range(3000):
        deep = cp.sin(deep)
    cost = cp.Sum((pose.translation - goal) ** 2) + cp.Sum(pose.rotation.log() ** 2) - ray[1] + deep**2 + y**2
    solver = pickle.loads(pickle.dumps(cp.Problem(cost).compile(target="cpu")))
    result = pickle.loads(pickle.dumps(solver.solve(params={goal: [[1, 2, 3], [3, 2, 1]]})))
    np.testing.assert_allclose(result[pose.translation], 2, atol=1e-6)
    np.testing.assert_allclose([*result[ray], result[y]], [0, 1, 0], atol=1e-6)


def test_threads(batch):
    solver, params, expected = batch
    with ThreadPoolExecutor(2) as pool:
        assert_same(solver.solve_batch(params=params, executor=pool), expected)


def test_a_pool_that_breaks_loses_nothing(batch):
    solver, params, expected = batch
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker, killed = pool.submit(os.getpid).result(), []

        def kill(part):
            killed.append(killed or os.kill(worker, 9))

        with pytest.warns(cp.CasparWarning, match="lost a worker"):
            assert_same(solver.solve_batch(params=params, executor=pool, callback=kill), expected)


def test_dask_with_a_worker_stopped_midway(batch):
    distributed, (solver, params, expected) = pytest.importorskip("distributed"), batch
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        assert_same(solver.solve_batch(params=params, executor=client), expected)
        victim, parts = min(client.run(os.getpid).values()), []

        def kill(part):
            parts.append(parts or os.kill(victim, 9))

        assert_same(solver.solve_batch(params=params, executor=client, callback=kill), expected)
        assert len(parts) > 2 and victim not in client.run(os.getpid, on_error="ignore").values()


def test_an_error_in_a_worker_reaches_the_caller():
    x, index = cp.Symbol("x", 3), cp.Parameter("index", value=[0])
    solver = cp.Problem(cp.Sum((x[index] - 2) ** 2)).compile()
    with ThreadPoolExecutor(1) as pool, pytest.raises(cp.ModelError, match="out of range"):
        solver.solve_batch(params={index: [[0], [7]]}, executor=pool)


@pytest.mark.cuda
def test_workers_on_a_gpu(batch):
    _, params, expected = batch
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        result = foot_forces.model()[0].compile(target="cuda").solve_batch(params=params, executor=pool)
    assert result.success.all() and result.target == "cuda"
    np.testing.assert_allclose(result.cost, expected.cost, rtol=1e-7)


@pytest.mark.parametrize("when", ["before", "meanwhile"])
def test_a_pool_that_is_shut_down_loses_nothing(batch, when):
    (solver, params, expected), pool, ended = batch, ThreadPoolExecutor(1), threading.Event()
    pool.submit(ended.wait, 60)  # so that no worker ever sees the tasks
    stop = threading.Timer(0.3 * (when == "meanwhile"), pool.shutdown, [False], {"cancel_futures": True})
    stop.start()
    stop.join(0.1)
    with pytest.warns(cp.CasparWarning, match="shut down"):
        assert_same(solver.solve_batch(params=params, executor=pool), expected)
    ended.set()
