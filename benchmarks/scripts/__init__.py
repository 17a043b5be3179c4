"""Whole scripts, from the interpreter's start to its exit, beside a peer's script for the same problem."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.measuring import empty_cache, timed, with_bytecode

REPEATS, FOLDER = 3, Path(__file__).parent
#: Ours, and the peer's with each of its settings.
SCRIPTS = {
    "A four-parameter fit": ("fit_caspar", "SciPy", [("fit_scipy",)]),
    "A five-state car, 120 steps": ("car_caspar", "CasADi", [("car_casadi",)]),
    "The quadrotor, 100 steps": (
        "quadrotor_caspar",
        "CasADi",
        [("quadrotor_casadi", symbols, "adaptive") for symbols in ("SX", "MX")],
    ),
}


def run(edit, name, *settings):
    """The seconds, and the cost that it prints."""
    env = with_bytecode()
    env["PYTHONPATH"] = os.pathsep.join([str(FOLDER.parents[1]), *filter(None, [env.get("PYTHONPATH")])])
    command = [sys.executable, FOLDER / f"{name}.py", str(edit), *settings]
    return timed(lambda: float(subprocess.check_output(command, env=env)))


def beside_peers(target):
    for title, (ours, peer, choices) in SCRIPTS.items():
        with empty_cache():
            cold, cost = run(0.0, ours)
            cached = median(run(0.0, ours)[0] for _ in range(REPEATS))
            edited = median(run(1e-6 * (k + 1), ours)[0] for k in range(REPEATS))
        runs = [[run(0.0, *choice) for _ in range(REPEATS)] for choice in choices]
        assert all(abs(own[0][1] / cost - 1) < 1e-4 for own in runs)
        theirs = min(median(seconds for seconds, _ in own) for own in runs)
        times = {
            "Cached, s": cached,
            "After an edit, s": edited,
            "Empty cache, s": cold,
            "Peer": peer,
            "Peer, s": theirs,
        }
        yield {"Script": title} | times | {"Cached over peer": cached / theirs, "Edited over peer": edited / theirs}


def second_compile(target):
    """`compile` of a bundle adjustment in a new process, once the model is written."""
    with empty_cache():
        cases = {"Empty cache": (0, 2000), "Other data": (1, 2000), "Other sizes": (0, 3000)}
        yield {
            f"{title}, ms": 1e3 * run(0.0, "bundle_compile", target, *map(str, case))[1]
            for title, case in cases.items()
        }
