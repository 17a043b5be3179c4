"""How the time of an iteration and the memory grow with ten times the size."""

from benchmarks import bundle_adjustment
from benchmarks.measuring import timed
from examples import quadrotor, smile_fitting


def single(problem, target, iterations):
    solver = problem.compile(target=target)
    result = min((solver.solve(max_iter=iterations) for _ in range(3)), key=lambda result: result.history.seconds[-1])
    return (result.history.seconds[-1] - result.history.seconds[0]) / result.nit, result.memory_bytes


def bundle(observations, target):
    bal = bundle_adjustment.read("Trafalgar-21", (observations // 2800, observations))
    return single(bundle_adjustment.model(bal)[0], target, 4)


def flight(steps, target):
    return single(quadrotor.on_arrays(steps)[0], target, 20)


def batch(count, target):
    solver, (_, quotes) = smile_fitting.model()[0].compile(target=target), smile_fitting.market(count)
    seconds, result = timed(lambda: solver.solve_batch(params={"quotes": quotes}), 3)
    return seconds / result.nit.mean(), result.memory_bytes


def tenfold(target):
    large = 10 if target == "cuda" else 1
    cases = {
        "Bundle adjustment, observations": (bundle, 500_000 if target == "cuda" else 365_000),
        "Quadrotor, steps": (flight, 100),
        "Smile fits": (batch, 10_000 * large),
    }
    for name, (run, size) in cases.items():
        (time, memory), (more_time, more_memory) = run(size, target), run(10 * size, target)
        yield {
            "Problem": name,
            "Size": (size, 10 * size),
            "An iteration, ms": (1e3 * time, 1e3 * more_time),
            "Its growth": more_time / time,
            "MB": (memory / 1e6, more_memory / 1e6),
            "Their growth": more_memory / memory,
        }
