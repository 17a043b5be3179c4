"""Exported solvers, built by CMake and run with no Python, beside the same solves from Python."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import bundle_adjustment
from examples import quadrotor

REPEATS = 10


def build(solver, folder):
    solver.export(folder)
    native = ["-DCMAKE_CUDA_ARCHITECTURES=native"] * (solver.target == "cuda")
    for arguments in (["-S", ".", "-B", "build", *native], ["--build", "build", "-j"]):
        subprocess.run(["cmake", *arguments], cwd=folder, check=True, capture_output=True)
    return folder / "build" / "solver_example"


def beside_python(target):
    ladybug = bundle_adjustment.read("Ladybug-49")
    problems = {"Quadrotor, N = 100": quadrotor.on_arrays(100)[0], "Ladybug-49": bundle_adjustment.model(ladybug)[0]}
    solvers = [problem.compile(target=target) for problem in problems.values()]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        programs = list(pool.map(build, solvers, [Path(scratch, str(k)) for k in range(len(solvers))]))
        for name, solver, program in zip(problems, solvers, programs):
            # It fails unless it finds Python's cost.
            words = subprocess.run([program, str(REPEATS)], check=True, capture_output=True, text=True).stdout.split()
            seconds = min(sum(map(solver.solve().seconds.get, ("setup", "solve"))) for _ in range(REPEATS))
            yield {
                "Problem": name,
                "Exported, ms": 1e3 * float(words[words.index("s") - 1]),
                "Python, ms": 1e3 * seconds,
            }
