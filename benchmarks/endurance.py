"""Whether memory stays flat over many solves and many models. Eight threads do the work, and check each answer."""

import ctypes
import gc
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import caspar as cp

THREADS = 8


def megabytes(target):
    """What the process holds on the host, and what is in use on the GPU."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6
    if target != "cuda":
        return np.array([host])
    import cupy

    free, total = cupy.cuda.Device().mem_info
    return np.array([host, (total - free) / 1e6])


def growth(job, count, target):
    """In MB over `count` jobs, once others have filled the allocators' pools. A GPU's compiler is too slow for many."""
    warm = 1 if target == "cuda" else 4
    with ThreadPoolExecutor(THREADS) as pool:

        def run(numbers):
            list(pool.map(lambda k: [job(number) for number in numbers[k::THREADS]].clear(), range(THREADS)))
            return megabytes(target)

        before = run(range(count, (1 + warm) * count))
        return tuple(run(range(count)) - before)


def repeated_solves(target, count=10_000):
    x, goal = cp.Symbol("x", 3), cp.Parameter("goal")
    solvers = [cp.Problem(cp.least_squares(cp.sinh(x) - goal)).compile(target=target) for _ in range(THREADS // 2)]

    def job(k):
        assert np.allclose(solvers[k % len(solvers)].solve(params={goal: k % 7}).x, np.arcsinh(k % 7))

    return growth(job, count, target)


def different_models(target, count=200):
    def job(k):
        x = cp.Symbol("x")
        assert abs(cp.Problem((x - (k + 0.5)) ** 2).solve(target=target)[x] - (k + 0.5)) < 1e-6

    return growth(job, count, target)


def leaks(target):
    titles = "Growth on the host, MB", "On the GPU, MB"
    yield {"After": "10,000 solves"} | dict(zip(titles, repeated_solves(target)))
    yield {"After": "200 different models"} | dict(zip(titles, different_models(target)))
