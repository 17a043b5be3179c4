"""How time and memory grow with ten times the size.

Each case takes a size, and returns seconds and bytes. The seconds are an iteration's where the number of those varies.
"""

import tracemalloc

import numpy as np

import caspar as cp
from benchmarks import bundle_adjustment, fits, online, sparse_rows
from benchmarks.measuring import timed
from caspar.scipy import curve_fit
from examples import quadrotor, smile_fitting


def iteration(problem, target, max_iter=None, method="auto"):
    solver = problem.compile(target=target, method=method)
    result = min((solver.solve(max_iter=max_iter) for _ in range(3)), key=lambda result: result.history.seconds[-1])
    return (result.history.seconds[-1] - result.history.seconds[0]) / result.nit, result.memory_bytes


def whole_call(call):
    """Its memory is the peak of the host's arrays."""
    tracemalloc.start()
    call()  # which compiles
    before, _ = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return timed(call, 3)[0], peak - before


def observed(rows, columns):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(rows, columns))
    return a, a @ rng.normal(size=columns) / columns**0.5 + 0.1 * rng.standard_t(2, rows)


def bundle(observations, target):
    bal = bundle_adjustment.read("Trafalgar-21", (observations // 2800, observations))
    return iteration(bundle_adjustment.model(bal)[0], target, 4)


def flight(steps, target):
    return iteration(quadrotor.on_arrays(steps)[0], target, 20)


def flight_by_sqp(steps, target):
    return iteration(quadrotor.on_arrays(steps)[0], target, 3, "sqp")


def batch(count, target):
    solver, (_, quotes) = smile_fitting.model()[0].compile(target=target), smile_fitting.market(count)
    seconds, result = timed(lambda: solver.solve_batch(params={"quotes": quotes}), 3)
    return seconds / result.nit.mean(), result.memory_bytes


def l1_fit(rows, target):
    a, y = observed(rows, 10)
    return iteration(cp.Problem(cp.Sum(abs(a @ cp.Symbol("w", 10) - y))), target, 10)


def regression(rows, target):
    a, y = observed(rows, 100)
    return iteration(cp.Problem(cp.least_squares(cp.tanh(a @ cp.Symbol("w", 100)) - np.tanh(y))), target, 5)


def graduated(rows, target):
    a, y = observed(rows, 3)
    return iteration(cp.Problem(cp.least_squares(a @ cp.Symbol("w", 3) - y, cp.Graduated(0.5))), target, 20)


def decays(rows, target):
    """Each row integrates from a start of its own."""
    starts, k = np.linspace(1, 2, rows)[:, None], cp.Symbol("k", value=[0.5])
    ends = cp.vmap(lambda start: cp.odeint(lambda y, t, k: -k * y**2, start, [0, 1.0], k)[-1])(starts)
    return iteration(cp.Problem(cp.least_squares(ends - starts / (1 + starts))), target, 3)


def growing_graph(poses, target):
    """Buffers double, so the memory of one step is up to twice its need. The second half spans one doubling."""
    sizes = []
    graph = online.Graph.corridor(cp.SE2, poses)
    times, _, _ = online.replay_caspar(graph, target, lambda result: sizes.append(result.memory_bytes))
    return np.median(times[-100:]), np.mean(sizes[poses // 2 :])


def sparse_product(n, target):
    cost, _ = sparse_rows.trend(n)
    (x,) = cp.Problem(cost).variables
    return iteration(cp.Problem(cost + cp.least_squares(x.mean())), target)


def fit(rows, target):
    (f, truth, start), x = fits.MODELS["A peak"], np.linspace(0, 4, rows)
    y = np.random.default_rng(0).normal(f(x, *truth), 0.05)
    return whole_call(lambda: curve_fit(f, x, y, start))


@cp.kernel
def smooth(x, out):
    i = cp.tid()
    out[i] = cp.tanh(x[i] + x[i + 1] + x[i + 2])


def launch(threads, target):
    x = np.linspace(0, 1, threads + 2)
    return whole_call(lambda: cp.launch(smooth, threads, x, np.empty(threads)))


def tenfold(target):
    large = 10 if target == "cuda" else 1
    cases = {
        "Bundle adjustment, observations": (bundle, 500_000 if target == "cuda" else 200_000),
        "Quadrotor, steps": (flight, 100),
        "Quadrotor by `sqp`, steps": (flight_by_sqp, 100),
        "Smile fits": (batch, 10_000 * large),
        "L1 fit, rows": (l1_fit, 5000),
        "Dense regression, rows": (regression, 10_000 * large),
        "`Graduated`, rows": (graduated, 100_000 * large),
        "`odeint`, rows": (decays, 1000 * large),
    }
    if target == "cpu":
        cases |= {
            "A sparse product and a long sum, unknowns": (sparse_product, 50_000),
            "A growing graph, poses": (growing_graph, 400),
            "`curve_fit`, rows": (fit, 100_000),
            "`@kernel`, threads": (launch, 1_000_000),
        }
    for name, (run, size) in cases.items():
        (time, memory), (more_time, more_memory) = run(size, target), run(10 * size, target)
        yield {
            "Problem": name,
            "Size": size,
            "Time, ms": 1e3 * time,
            "Growth of time": more_time / time,
            "Memory, MB": memory / 1e6,
            "Growth of memory": more_memory / memory,
        }
