"""Models written in C++, beside the same in Python. Both find their solver in the cache."""

import subprocess
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import bundle_adjustment
from benchmarks.cpp import models
from benchmarks.measuring import timed
from caspar import cpp

HERE, REPEATS, LOOP = Path(__file__).parent, 9, 120


def closed_loop(solver):
    state, plan, times, total = models.HANGING, solver.solve(max_iter=1000), [], 0
    for _ in range(LOOP):
        state = models.step(state, plan["u"][0])
        seconds, plan = timed(lambda: solver.solve(params={"now": state}, warm_start=plan.shifted(), max_iter=1))  # noqa: B023
        times.append(seconds)
        total += plan.cost
    return median(times), total


def twenty_iterations(solver):
    runs = [timed(lambda: solver.solve(max_iter=20)) for _ in range(REPEATS)]
    return median(seconds for seconds, _ in runs), runs[0][1].cost


def beside_python(target):
    scene = bundle_adjustment.read("Ladybug-49")
    with tempfile.TemporaryDirectory() as scratch:
        program, file = Path(scratch, "timed"), Path(scratch, "ladybug.txt")
        folders = [f"-I{cpp.PKG_CONFIG_PATH.parents[1] / 'include'}", f"-I{HERE.parents[1] / 'examples/cpp'}"]
        subprocess.run(["c++", "-std=c++17", "-O2", *folders, HERE / "timed.cpp", "-o", program], check=True)
        models.write_bal(file, scene)

        def run(which, repeats):
            done = subprocess.run([program, target, which, str(repeats)], check=True, capture_output=True)
            return [*map(float, done.stdout.split())]

        cases = [
            ("Cart-pole, one step of control", "mpc", LOOP, models.controller, "sqp", closed_loop),
            ("Ladybug-49, 20 iterations", file, REPEATS, lambda: models.adjustment(scene), "lm", twenty_iterations),
        ]
        for name, which, repeats, model, method, solve in cases:
            first, _ = timed(lambda: run(which, 0))  # noqa: B023
            start = median(run(which, 0)[0] for _ in range(REPEATS))

            def set_up():
                (solver := model().compile(target, method=method)).solve(max_iter=0)  # noqa: B023
                return solver

            python_start, solver = timed(set_up, 3)
            rounds = [(run(which, repeats)[1:], solve(solver)) for _ in range(3)]
            (seconds, answer), (python_seconds, python_answer) = map(min, zip(*rounds))
            yield {
                "Problem": name,
                "First run, s": first,
                "C++ start, ms": 1e3 * start,
                "Python start, ms": 1e3 * python_start,
                "C++ solve, ms": 1e3 * seconds,
                "Python solve, ms": 1e3 * python_seconds,
                "Costs differ by": f"{abs(answer / python_answer - 1):.0e}",
            }
