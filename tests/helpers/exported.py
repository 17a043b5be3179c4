"""Building an export with nothing but a C compiler, and checking what `tests/export/systems/program.c` says."""

import struct
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import caspar as cp

SYSTEMS = Path(__file__).parents[1] / "export" / "systems"
STRICT = "-std=c99", "-pedantic-errors"
CONVERGED, MAX_ITERATIONS, TIME_LIMIT, NO_CLOCK = 0, 1, 2, 9


def zig(target):
    return Path(find_spec("ziglang").origin).with_name("zig"), "cc", "-target", target, "-g0", "-fno-sanitize=all"


def run(*command, **settings):
    done = subprocess.run([*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **settings)
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


def link(folder, name, *command):
    sources = sorted(folder.glob("src/*.c"))
    run(*command, f"-I{folder}/include", f"-I{folder}/src", SYSTEMS / "program.c", *sources, "-lm", "-o", folder / name)
    return folder / name


def pendulum(stages):
    x, u = cp.Symbol("x", (stages + 1, 2)), cp.Symbol("u", (stages, 1), lower=-1, upper=1)
    dynamics = cp.FiniteDifference(lambda x, u: [x[1], u[0] - cp.sin(x[0])], x, u, 0.1)
    return cp.Problem(cp.Sum(x**2) + 0.01 * cp.Sum(u**2), [x[0] == cp.Parameter("now", value=[1, 0.5]), dynamics])


def decay():
    t, p = np.linspace(0, 4, 100), cp.Symbol("p", value=[1.0, 1.0])
    return cp.Problem(cp.least_squares(p[0] * cp.exp(-p[1] * t) - 2 * np.exp(-0.5 * t) + 0.01 * np.sin(99 * t)))


def native_answer(solver):
    """Status, cost and point of each solve in `program.c`, but for the last two."""
    results = [solver.solve()]
    for _ in range(10 * (solver.method == "sqp")):
        plan = results[-1].shifted()
        results.append(solver.solve(params={"now": plan["x"][0] + 0.01}, warm_start=plan, max_iter=2))
    assert results[0].success
    return np.concatenate([[CONVERGED if x.success else MAX_ITERATIONS, x.cost, *x.x] for x in results])


def check(said, native, has_clock=True):
    """Returns the largest difference."""
    *numbers, by_own_clock, by_users_clock = (struct.unpack(">d", bytes.fromhex(x))[0] for x in said.split())
    np.testing.assert_allclose(numbers, native, rtol=1e-6, atol=1e-6)
    assert (by_own_clock, by_users_clock) == (CONVERGED if has_clock else NO_CLOCK, TIME_LIMIT)
    return abs(numbers - native).max()
