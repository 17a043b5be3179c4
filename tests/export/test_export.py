"""Exported projects are built by CMake, and run with no Python."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caspar as cp
from caspar.formats.bal import reprojection
from caspar.formats.bal.synthetic import scene
from examples import foot_forces, quadrotor, robertson

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
pytestmark = pytest.mark.skipif(not shutil.which("cmake", path=PATH), reason="needs CMake")
TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def run(*command, **environment):
    done = subprocess.run(
        [*map(str, command)], env=os.environ | {"PATH": PATH} | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder, *settings):
    run("cmake", "-S", folder, "-B", folder / "build", *settings)
    run("cmake", "--build", folder / "build", "-j", 4)
    return folder / "build"


def bundle():
    s = scene()
    errors = cp.vmap(reprojection)(
        s.cameras[s.camera_index], s.points[s.point_index], cp.Parameter("pixels", value=s.pixels)
    )
    return cp.Problem(cp.least_squares(errors))


def kinks():
    x, y = cp.Symbol("x", 4), cp.Parameter("y", value=[3, 0.5, -2, 1.5])
    return cp.Problem(cp.least_squares(x - y) + cp.Sum(abs(x)), [cp.norm(x[2:]) <= 1, x.max() <= 1.5])


def outliers():
    t, b = np.linspace(0, 4, 60), cp.Symbol("b", value=[9.0, 0.1])
    y = cp.Parameter("y", value=2.5 * np.exp(-1.3 * t) + 0.01 * np.sin(99 * t) + (np.arange(60) % 4 == 1))
    return cp.Problem(cp.least_squares(b[0] * cp.exp(-b[1] * t) - y, cp.Graduated(0.05)))


def kinetics():
    problem, k = robertson.model(*robertson.measurements())
    k.value = 3 * robertson.TRUE
    return problem


@pytest.mark.parametrize(
    "model",
    [
        bundle,
        lambda: quadrotor.on_arrays(100)[0],
        kinks,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (kinetics, outliers)),
    ],
    ids=["bundle", "quadrotor", "kinks", "kinetics", "outliers"],
)
@pytest.mark.parametrize("target", TARGETS)
def test_it_gives_pythons_answer(tmp_path, target, model):
    (solver := model().compile(target=target)).export(folder := tmp_path / "a b")
    built = build(folder, *["-DCMAKE_CUDA_ARCHITECTURES=native"] * (target == "cuda"))
    assert "3 of a batch of 3" in run(built / "solver_example", 2, tmp_path / "x.txt")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "x.txt"), solver.solve().x, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("linear_solver", ["schur", "pcg"])
def test_blocks_on_a_plateau_are_no_success(tmp_path, linear_solver):
    """Four peaks are fitted, of which the last starts near its data, far off, or where its slopes underflow.
    No row reads a fifth."""
    t, b = np.linspace(0, 10, 50), cp.Symbol("b", (5, 3))
    y = np.exp(-((t - 5) ** 2)) + np.random.default_rng(0).normal(0, 0.01, 50)
    errors = cp.vmap(lambda b, t, y: b[0] * cp.exp(-((t - b[1]) ** 2) / b[2] ** 2) - y)(
        b[np.repeat(np.arange(4), 50)], np.tile(t, 4), np.tile(y, 4)
    )
    solver = cp.Problem(cp.least_squares(errors)).compile("cpu", options={"linear_solver": linear_solver})
    solver.export(tmp_path)
    (tmp_path / "example.cpp").write_text(PEAKS)
    assert run(build(tmp_path) / "solver_example").split() == ["converged", "stalled", "stalled"]


@pytest.mark.parametrize("target", TARGETS)
def test_it_goes_on_from_a_saddle(tmp_path, target):
    x = cp.Symbol("x", 2)
    solver = cp.Problem(cp.least_squares(cp.stack([x[0] * x[1] - 1, x[0] - x[1]]))).compile(target)
    solver.export(tmp_path)
    run(
        build(tmp_path, *["-DCMAKE_CUDA_ARCHITECTURES=native"] * (target == "cuda")) / "solver_example",
        1,
        tmp_path / "x",
    )
    np.testing.assert_allclose(abs(np.loadtxt(tmp_path / "x")), 1)


def test_only_parameters_that_set_up_copies_stay_inputs(tmp_path):
    """A limit that shares an entry with another is no copy, even while it is the tighter one."""
    names = "top", "tighter", "head", "tail", "summed"
    top, tighter, head, tail, summed = (cp.Parameter(x, n, value=1.0) for x, n in zip(names, (2, (), 15, 25, 40)))
    b = cp.Symbol("b", (4, 2), lower=0)
    c = cp.Symbol("c", (2, 2), upper=top)
    rows = b[np.arange(40) % 4], c[np.arange(40) % 2], cp.concatenate([head, tail]), np.cumsum(summed)
    errors = cp.vmap(lambda b, c, t, y: b * t + c - y)(*rows)
    problem = cp.Problem(cp.least_squares(errors), [b[0, 0] >= tighter])
    with pytest.warns(cp.CasparWarning, match="works on 'tighter', 'summed', so"):
        problem.compile("numpy", options={"linear_solver": "schur"}).export(tmp_path)
    tables = (tmp_path / "src/tables.h").read_text()
    assert [f'"{name}"' in tables for name in names] == [True, False, True, True, False]


PEAKS = r"""
#include "solver.h"
#include <stdio.h>
int main(void) {
  solver_solver *solver = solver_create(1, 1);
  const solver_options options = solver_defaults();
  const double centres[] = {4.5, 22, 300};
  for (int k = 0; k < 3; ++k) {
    double x[] = {1, 4.5, 1, 1, 4.5, 1, 1, 4.5, 1, 1, centres[k], 1, 1, 1, 1};
    const int status = solver_solve(solver, x, NULL, &options).status;
    puts(status == SOLVER_CONVERGED ? "converged" : status == SOLVER_STALLED ? "stalled" : "other");
  }
  solver_destroy(solver);
}
"""


PROGRAM = r"""
#include <feet.h>
#include <stdio.h>
#include <stdlib.h>
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);
static int calls;
void *malloc(size_t n) { return ++calls, __libc_malloc(n); }
void *calloc(size_t n, size_t m) { return ++calls, __libc_calloc(n, m); }
int main(void) {
  enum { N = 7 };
  static double x[N][FEET_UNKNOWNS], p[N][FEET_PARAMETERS], y[FEET_MULTIPLIERS];
  feet_result results[N];
  feet_solver *solver = feet_create(2, 3);
  for (int k = 0; k < N; ++k) {
    feet_initial(x[k], p[k]);
    p[k][feet_find("wrench", 0)] = 30 * k, p[k][feet_find("wrench", 0) + 2] = 200;
    p[k][feet_find("contact", 0)] = k % 2;
  }
  const int before = calls;
  feet_options options = feet_defaults();
  feet_solve_batch(solver, N, *x, *p, &options, results);
  const long cold = feet_solve(solver, x[6], p[6], &options).iterations;
  options.warm = 1;
  const long warm = feet_solve(solver, x[6], p[6], &options).iterations;
  feet_multipliers(solver, y);
  printf("%d %ld %ld %.17g", calls - before, cold, warm, y[1]);
  for (int k = 0; k < N; ++k) printf(" %.17g", results[k].cost);
  feet_destroy(solver);
}
"""


@pytest.mark.parametrize("target", TARGETS)
def test_a_c_program_links_by_pkg_config_and_allocates_nothing(tmp_path, target):
    (solver := foot_forces.model()[0].compile(target=target)).export(tmp_path, name="feet")
    built = build(tmp_path, *["-DCMAKE_CUDA_ARCHITECTURES=native"] * (target == "cuda"))
    run("ctest", "--test-dir", built)
    run("cmake", "--install", built, "--prefix", tmp_path / "usr")
    (found,), program = (tmp_path / "usr").rglob("feet.pc"), tmp_path / "program.c"
    program.write_text(PROGRAM)
    if not shutil.which("pkg-config"):
        flags = [
            f"-I{tmp_path}/usr/include",
            *found.read_text().partition("Libs:")[2].replace("${pcfiledir}", str(found.parent)).split(),
        ]
    else:
        flags = run("pkg-config", "--cflags", "--libs", "feet", PKG_CONFIG_PATH=str(found.parent)).split()
    run("cc", program, "-o", tmp_path / "program", *flags)
    allocations, cold, warm, multiplier, *costs = map(float, run(tmp_path / "program").split())
    params = {"wrench": [[30 * k, 0, 200, 0, 0, 0] for k in range(7)], "contact": [[k % 2, 1, 1, 1] for k in range(7)]}
    ours = solver.solve_batch(params=params)
    np.testing.assert_allclose([*costs, multiplier], [*ours.cost, ours.multiplier("friction")[6, 1]], rtol=1e-5)
    assert warm < cold and (allocations == 0 or target == "cuda")  # the driver has its own needs


CONTROLLER = r"""
#include <cstdio>
#include <mpc.hpp>
extern "C" void *__libc_malloc(size_t);
static int calls;
extern "C" void *malloc(size_t n) noexcept { return ++calls, __libc_malloc(n); }
static double y[MPC_MULTIPLIERS], z[MPC_UNKNOWNS], shifted[MPC_MULTIPLIERS];
int main() {
  mpc::Solver solver(1);
  try {
    solver.set_multipliers(y);
    return 1;  // there has been no solve
  } catch (const std::logic_error &) {}
  const int before = calls;
  solver.solve();
  solver.options.max_iter = 1;
  int not_finite = 0;
  for (int k = 0; k < 4; ++k) {
    solver.shift(k == 3 ? 2 : 1);
    solver.parameter("now")[1] = k == 1 ? 0.0 / 0.0 : 0.4 - 0.1 * k;
    not_finite += solver.solve().status == MPC_NOT_FINITE;
  }
  solver.multipliers(y), solver.bound_multipliers(z);
  solver.set_multipliers(shifted, solver.x.data());  // anything else, and then back
  solver.set_multipliers(y, z);
  solver.shift(), solver.multipliers(shifted), solver.bound_multipliers(z);
  std::printf("%d %d", calls - before, not_finite);
  for (double entry : solver.x) std::printf(" %.17g", entry);
  for (double entry : z) std::printf(" %.17g", entry);
  for (double entry : shifted) std::printf(" %.17g", entry);
}
"""


@pytest.mark.parametrize("target", TARGETS)
def test_a_controller_shifts_and_iterates_as_in_python(tmp_path, target):
    x, u = cp.Symbol("x", (13, 2)), cp.Symbol("u", (12, 1), lower=-1, upper=1)
    now = cp.Parameter("now", value=[1, 0.5])
    dynamics = cp.FiniteDifference(lambda x, u: [x[1], u[0] - cp.sin(x[0])], x, u, 0.1)
    problem = cp.Problem(cp.Sum(x**2) + 0.01 * cp.Sum(u**2), [x[0] == now, dynamics])
    (solver := problem.compile(target=target, method="sqp")).export(tmp_path, name="mpc")
    (tmp_path / "example.cpp").write_text(CONTROLLER)
    built = build(tmp_path, *["-DCMAKE_CUDA_ARCHITECTURES=native"] * (target == "cuda"))
    allocations, not_finite, *numbers = map(float, run(built / "mpc_example").split())
    last = solver.solve()
    for speed, steps in [(0.4, 1), (np.nan, 1), (0.2, 1), (0.1, 2)]:
        last = solver.solve(params={now: [1, speed]}, warm_start=last.shifted(steps), max_iter=1)
    point, of_bounds, multipliers = np.split(numbers, [38, 76])
    assert not_finite == 1 and (allocations == 0 or target == "cuda")
    np.testing.assert_allclose(point, last.shifted().x, atol=1e-6)
    np.testing.assert_allclose(multipliers, last.shifted().multiplier(dynamics).ravel(), atol=1e-5)
    np.testing.assert_allclose(of_bounds[26:-1], last.multiplier(u)[1:, 0], atol=1e-4)
    assert of_bounds[26] < -0.01


def small():
    x, index = cp.Symbol('x"\n*/', 3), cp.Parameter("index", value=[0, 2, 1])
    return cp.Problem(cp.least_squares(cp.exp(x[index]) - cp.Parameter("y", value=[1, 2, 3]))).compile(target="numpy")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_builds_for_an_orin(tmp_path):
    with pytest.warns(cp.CasparWarning, match="works on 'index'"):
        small().export(tmp_path, target="cuda")
    assert b"sm_87" in (build(tmp_path, "-DCMAKE_CUDA_ARCHITECTURES=87") / "solver_example").read_bytes()


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs ziglang")
@pytest.mark.slow
def test_c_cross_compiles_for_aarch64(tmp_path):
    with pytest.warns(cp.CasparWarning):
        small().export(tmp_path)
    (compiler := tmp_path / "cc").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -m ziglang cc -target aarch64-linux-gnu "$@"\n'
    )
    compiler.chmod(0o755)
    cross = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_C_COMPILER={compiler}"
    built = build(
        tmp_path, *cross, "-DBUILD_TESTING=OFF", "-DBUILD_SHARED_LIBS=ON", "-DCMAKE_LINK_DEPENDS_USE_LINKER=OFF"
    )
    assert (built / "libsolver.so").read_bytes()[18] == 183  # ELF's number for the machine


def test_onnx_runtime_runs_a_constrained_solve(tmp_path):
    runtime, (problem, forces) = pytest.importorskip("onnxruntime"), foot_forces.model()
    (solver := problem.compile(target="cpu")).export(tmp_path, format="onnx")
    (options := runtime.SessionOptions()).register_custom_ops_library(str(tmp_path / "libsolver_onnx.so"))
    session = runtime.InferenceSession(tmp_path / "solver.onnx", options)
    for params in (
        {"wrench": np.array([90.0, 0, 200, 0, 0, 5])},
        {"wrench": np.ones(6), "contact": np.arange(4.0) % 2},
    ):
        found, status, cost = session.run(["forces", "status", "cost"], params)
        ours = solver.solve(params=params)
        np.testing.assert_allclose([*found.ravel(), cost, status], [*ours[forces].ravel(), ours.cost, 0], atol=1e-8)
    assert "needs ONNX Runtime 1.16" in registered_with_version_15(tmp_path / "libsolver_onnx.so")


def registered_with_version_15(library):
    """The error that a runtime gets whose `GetApi` has no later table. `CreateStatus` is each table's first entry."""
    errors, pointer = [], ctypes.c_void_p
    create_status = ctypes.CFUNCTYPE(pointer, ctypes.c_int, ctypes.c_char_p)(lambda _, text: errors.append(text) or 1)
    table = ctypes.pointer(create_status)
    get_api = ctypes.CFUNCTYPE(pointer, ctypes.c_uint32)(lambda n: ctypes.cast(table, pointer).value if n <= 15 else 0)
    assert ctypes.CDLL(library).RegisterCustomOps(None, ctypes.pointer(get_api)) == 1
    return errors[0].decode()
