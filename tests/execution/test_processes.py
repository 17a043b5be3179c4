"""The compile cache and the process: forks, races, damaged files, and models that differ in one bit."""

import logging
import os
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from test_solver_geometry import errors, scene

import caspar as cp
from caspar.backends import cache
from caspar.backends.cpu import toolchain

#: Prints the centre that it finds, and logs each compile.
CENTRE = """
    import logging, sys
    import caspar as cp
    logging.basicConfig(level="INFO")
    x = cp.Symbol("x")
    print(cp.Problem((x - float(sys.argv[1])) ** 2).solve(target="cpu")[x])
"""


def python(script, *args, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def centre(c, **options):
    x = cp.Symbol("x")
    return cp.Problem((x - c) ** 2).solve(**{"target": "cpu"} | options)[x]


FORK = """
    import os, sys
    import numpy as np
    import caspar as cp
    x = cp.Symbol("x", 300_000)
    problem = cp.Problem(cp.least_squares(cp.sin(x) - 0.5))
    solver = problem.compile(target=sys.argv[1], options={"threads": 2})

    def report(solve):
        try:
            print(np.allclose(solve().x, np.pi / 6), flush=True)
        except cp.DeviceError as error:
            print("spawn" in str(error), "DeviceError", flush=True)

    report(solver.solve)
    if os.fork() == 0:
        report(solver.solve)
        report(lambda: problem.solve(target=sys.argv[1]))
        os._exit(0)
    assert os.wait()[1] == 0
    report(solver.solve)
"""


def test_solving_after_a_fork():
    assert python(FORK, "cpu").stdout.split() == ["True"] * 4


@pytest.mark.cuda
def test_a_fork_after_cuda_has_started_is_told_to_spawn():
    assert python(FORK, "cuda").stdout.splitlines() == ["True", "True DeviceError", "True DeviceError", "True"]


def test_processes_race_to_fill_the_cache(empty_cache):
    with ThreadPoolExecutor(8) as pool:
        assert [float(done.stdout) for done in pool.map(python, [CENTRE] * 8, [3] * 8)] == [3] * 8
    assert list(empty_cache.iterdir()) == cache.entries() != []


def test_threads_race_and_then_the_cache_is_damaged(empty_cache):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(centre, [3] * 8)) == [3] * 8
    for keep in (0.5, 0):
        for entry in cache.entries():
            os.truncate(entry, int(keep * entry.stat().st_size))
        assert centre(3) == 3


def test_the_cache_tells_one_bit_apart_and_ignores_hash_seeds(empty_cache):
    for seed, (c, compiles) in enumerate([(1, True), (1 + 2**-30, True), (1, False), (1 + 2**-30, False)]):
        done = python(CENTRE, c, PYTHONHASHSEED=str(seed))
        assert (float(done.stdout), "Compiling" in done.stderr) == (c, compiles)


def test_a_bundle_adjustment_of_another_size_compiles_nothing(empty_cache, target, caplog):
    def solve(s):
        cameras, points = cp.Symbol("cameras", value=s.cameras), cp.Symbol("points", value=s.points)
        return cp.Problem(cp.least_squares(errors(s, cameras, points))).solve(target=target, max_iter=5)

    solve(scene(8, 30))  # up to 100 unknowns, a program also watches for plateaus
    with caplog.at_level(logging.INFO, "caspar"):
        for size in [(7, 20), (9, 32), (40, 130)]:
            result = solve(scene(*size))
            assert result.cost < 0.5 * result.initial_cost
    assert "Compiling" not in caplog.text


def test_generated_code_is_the_same_in_every_process():
    script = f"""
        import sys
        sys.path.insert(0, {os.path.dirname(scene.__code__.co_filename)!r})
        padding = [object() for _ in range(int(sys.argv[1]))]
        import caspar as cp
        from caspar.backends.cpu import toolchain
        from test_solver_geometry import errors, scene
        from test_solver_models import MODELS

        def show(compiler, source, job=None):
            sources.append(source)
            raise cp.CompileError

        toolchain.build, s, sources = show, scene(), []
        residuals = [MODELS[name].residuals(cp.Symbol("x", value=MODELS[name].start)) for name in ("centred", "graph")]
        residuals.append(errors(s, cp.Symbol("c", value=s.cameras), cp.Symbol("p", value=s.points)))
        for r in residuals[:: int(sys.argv[2])]:
            try:
                cp.Problem(cp.least_squares(r, cp.Huber(1.0))).compile(target="cpu")
            except cp.CompileError:
                print(*sorted(sources), "END")
                sources.clear()
    """
    forward = python(script, 0, 1, PYTHONHASHSEED="1").stdout.split("END\n")[:-1]
    backward = python(script, 12345, -1, PYTHONHASHSEED="2").stdout.split("END\n")[:-1]
    assert [a == b for a, b in zip(forward, backward[::-1])] == [True] * 3


def test_a_solved_problem_can_be_sent_to_another_process():
    x, y = cp.Symbol("x"), cp.Parameter("y", (None,), value=[9, 1, 2, 6])
    problem = cp.Problem(cp.least_squares(x - y[1:]))
    result = pickle.loads(pickle.dumps(problem.solve(target="numpy")))
    script = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])).solve(target='numpy')['x'])"
    assert [result["x"], float(python(script, pickle.dumps(problem).hex()).stdout)] == pytest.approx([3, 3])


def test_a_failed_build_raises_on_every_call(empty_cache, monkeypatch):
    x = cp.Symbol("x")
    problem = cp.Problem((x - 1) ** 2)
    for compiler in ("false", "false", "no-such-compiler", "true"):
        monkeypatch.setenv("CC", compiler)
        with pytest.raises(cp.CompileError, match=compiler):
            problem.solve(target="cpu")
    assert cache.entries() == []


def test_a_cache_that_cannot_be_written(empty_cache, caplog):
    empty_cache.write_text("a file where the folder should be")
    assert centre(2) == 2
    assert "not being cached" in caplog.text


def test_without_a_compiler(monkeypatch):
    monkeypatch.setattr(toolchain, "find_compiler", lambda: None)
    with pytest.warns(cp.CasparWarning, match="No C compiler") as warned:
        assert centre(2, target="auto") == 2
    assert warned[0].filename == __file__
    with pytest.raises(cp.CompileError, match="ziglang"):
        centre(2)


def test_without_a_gpu():
    script = """
        import caspar as cp
        x = cp.Symbol("x", 100_000)
        problem = cp.Problem(cp.least_squares(x - 1))
        try:
            problem.compile(target="cuda")
        except cp.DeviceError:
            print(problem.compile().target)
    """
    assert python(script, CUDA_VISIBLE_DEVICES="").stdout.strip() == "cpu"


def test_importing_loads_nothing_heavy():
    loaded = python("import sys; from caspar import *; print(*sys.modules)").stdout.split()
    assert not np.isin(["scipy", "cupy", "cuda", "rich", "typer", "matplotlib"], loaded).any()


def test_names_load_on_first_use():
    script = """
        import sys, caspar as cp
        print(*sys.modules)
        import numpy as np
        x = cp.Symbol("x", (5, 2))
        cp.least_squares(cp.vmap(np.sin)(x)), cp.FiniteDifference(np.cos, x, None, 0.1)
        print(*sys.modules)
    """
    at_first, with_model = (
        {name.removeprefix("caspar.") for name in line.split() if name.startswith("caspar.")}
        for line in python(script).stdout.splitlines()
    )
    assert not at_first
    loaded = {name.partition(".")[0] for name in with_model}
    assert loaded == {"model", "ir", "arrays", "copies", "threads", "system", "errors"}
    assert not with_model & {"model.from_torch", "model.printing", "model.geometry", "model.linalg", "ir.program"}
    assert {"Problem", "sin", "formats", "plots", "profiler", "runtime"} <= set(dir(cp))
    assert not hasattr(cp, "Problme")
