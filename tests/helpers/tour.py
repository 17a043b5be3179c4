"""Each part of Caspar that touches the system, once. `scripts/test-wine`, `test-arm` and `test-conda` run this."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from control_models import by_scheme

import caspar as cp
from caspar import system
from caspar.backends import cache
from caspar.backends.cpu import blas, native, toolchain
from caspar.formats.bal import synthetic

MAIN = """
#include <stdio.h>
#include "solver.h"
int main(void) {
  double x[2] = {1, 1};
  const int status = solver_solve(solver_create(2, 0), x, NULL, NULL).status;
  printf("%.12g %.12g", x[0], x[1]);
  return status;
}
"""


def decay():
    t, b = np.linspace(0, 4, 50), cp.Symbol("b", value=[1.0, 1.0])
    y = cp.Parameter("y", value=2 * np.exp(-0.5 * t))
    return cp.Problem(cp.least_squares(b[0] * cp.exp(-b[1] * t) - y)), y


def test_a_controller():
    solver = by_scheme("rk4")().compile(target="cpu")
    first = solver.solve()
    assert first.success and first.linear_solver == "riccati"
    assert solver.solve(warm_start=first).cost == pytest.approx(first.cost)
    assert first.cost == pytest.approx(by_scheme("rk4")().solve(target="numpy").cost)


def test_a_batch_in_threads():
    (problem, y), heights = decay(), np.linspace(1, 3, 500)
    batch = problem.compile(target="cpu", options={"threads": 3}).solve_batch(params={y: np.outer(heights, y.value)})
    np.testing.assert_allclose(batch.x, np.c_[2 * heights, np.full(500, 0.5)], rtol=1e-6)


def test_a_sparse_mesh_gives_the_same_bits_in_any_number_of_threads():
    truth, x = np.sin(np.arange(40_000)), cp.Symbol("x", 40_000)
    grid = np.arange(40_000).reshape(200, 200)
    a, b = np.append(grid[1:], grid[:, 1:]), np.append(grid[:-1], grid[:, :-1])
    problem = cp.Problem(cp.least_squares(x[a] - x[b] - (truth[a] - truth[b])) + x[0] ** 2)
    one, three = (problem.solve(target="cpu", options={"linear_solver": "ldlt", "threads": n}).x for n in (1, 3))
    np.testing.assert_allclose(one, truth, atol=1e-6)
    assert (one == three).all() and native._libraries["caspar.linalg.sparse"]


def test_a_large_dense_fit_leaves_the_users_blas_its_threads():
    shared = blas.location()[0] == blas.SHARED and ctypes.CDLL(blas.SHARED, ctypes.RTLD_GLOBAL)
    if shared:
        shared.openblas_set_num_threads(3)
    rng, w = np.random.default_rng(0), cp.Symbol("w", 400)
    a, y = rng.normal(size=(3000, 400)), rng.normal(size=3000)
    for name in ("cholesky", "qr"):
        result = cp.Problem(cp.least_squares(a @ w - y)).solve(target="cpu", options={"linear_solver": name})
        np.testing.assert_allclose(result.x, np.linalg.lstsq(a, y)[0], atol=1e-8)
    assert blas._addresses.cache_info().currsize and (not shared or shared.openblas_get_num_threads() == 3)


def test_special_functions_and_a_users_c():
    x = cp.Symbol("x", value=np.linspace(0.5, 2, 9))
    cube = cp.CustomKernel("cube", "double cube(double x) { return x * x * x; }")
    f = cp.stack([cube(x), cp.sin(x) * cp.cos(x), cp.erf(x), cp.atan2(x, 2), x**1.5, cp.log1p(x), cp.tanh(x)])
    np.testing.assert_allclose(cp.function([x], f, target="cpu")(x.value), cp.evaluate(f), rtol=1e-13)


def test_saving_over_a_file_and_loading(tmp_path):
    for _ in range(2):
        decay()[0].compile(target="cpu").save(path := tmp_path / "größe λ.caspar")
    np.testing.assert_allclose(cp.load(path).solve().x, [2, 0.5])


def test_an_export_builds_and_runs(tmp_path):
    decay()[0].compile(target="cpu").export(folder := tmp_path / "a b")
    (folder / "main.c").write_text(MAIN)
    sources = [path.relative_to(folder) for path in folder.glob("src/*.c")]
    command = [*toolchain.compiler(), "-O1", "-w", "-Iinclude", "main.c", *sources, "-lm", "-pthread"]
    subprocess.run([*command, "-o", "main.exe"], cwd=folder, check=True)
    np.testing.assert_allclose([*map(float, subprocess.check_output([folder / "main.exe"]).split())], [2, 0.5])


def test_another_process_finds_the_cache_which_can_be_cleared_while_in_use(empty_cache):
    solver = decay()[0].compile(target="cpu")
    script = "from tour import decay; print(*decay()[0].solve().x)"
    folders = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    settings = {"CASPAR_JIT_DISABLE": "1", "CC": "false", "PYTHONPATH": folders}
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)
    np.testing.assert_allclose([*map(float, printed.split())], [2, 0.5])
    assert cp.runtime.clear_cache() > 0 and not cache.entries() and solver.solve().success


def test_the_command_line_refines_a_file_in_place_on_a_console_of_few_letters(tmp_path):
    scene = synthetic.scene()
    scene.write(path := tmp_path / "λ.txt.gz", result := scene.problem.solve(target="cpu", max_iter=0))
    command = [sys.executable, "-m", "caspar", "solve", path, "-o", path]
    subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp437"}, check=True)
    assert cp.formats.read(path).problem.solve(max_iter=0).cost < result.cost / 2


def test_ctrl_c(ctrl_c_after):
    x = cp.Symbol("x", value=np.full(20_000, -1.0))
    cost = cp.Sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    solver = cp.Problem(cost).compile(target="cpu", method="lbfgs")
    with pytest.raises(KeyboardInterrupt):
        ctrl_c_after(0.5)
        solver.solve(max_iter=10**9, tol=0)
    assert solver.solve(max_iter=2).nit == 2


def test_the_memory_and_a_lock():
    assert 2**28 < system.memory_bytes() < 2**46
    with system.try_lock(name := f"caspar-test-{os.getpid()}"):
        assert system.try_lock(name) is None
    system.try_lock(name).close()
