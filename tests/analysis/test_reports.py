"""Plans, profiles, pictures and defaults."""

import re

import numpy as np
import pytest

import caspar as cp
from caspar.formats.bal.synthetic import scene
from examples import quadrotor

COMPILED = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
MODELS = {"bundle": lambda: scene().problem, "quadrotor": lambda: quadrotor.on_arrays(100)[0]}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("target", COMPILED)
def test_the_plan_and_the_profile_match_the_solve(target, name):
    solver = MODELS[name]().compile(target=target)
    before, plan = cp.runtime.get_memory_usage()["total"], solver.explain()
    assert cp.runtime.get_memory_usage()["total"] <= before
    result = solver.solve()
    assert plan.memory_bytes == pytest.approx(result.memory_bytes, rel=0.1)
    assert f"Linear solver: {result.linear_solver}, as " in plan and f"Target: {target}, as asked" in plan
    with cp.profiler.profile() as profile:
        profiled = solver.solve()
    assert profiled.nit == result.nit and profile.sparsity == plan.sparsity == cp.runtime.get_sparsity_info()
    assert sum(row.seconds for row in profile.rows) == pytest.approx(profiled.seconds.solve, rel=0.1)
    kernels = [row for row in profile.rows if row.launches]
    assert len(kernels) > 5 and all((row.registers is not None) == (target == "cuda") for row in kernels)
    assert (profile.transfers["uploaded"] > 0) == (target == "cuda") and "| Kernel " in profile.table()


def test_sparsity_is_counted():
    found = scene().problem.compile(target="numpy").explain().sparsity
    assert (found["rows"], found["columns"]) == (10_000, 3144) and 110_000 <= found["nonzeros"] <= 120_000


def test_what_will_not_fit_is_refused_with_both_figures():
    solver = scene().problem.compile(target="numpy", options={"memory_limit": 100_000})
    with pytest.raises(
        cp.DeviceError, match=f"needs {solver.explain().memory_bytes:,} bytes, and memory_limit is 100,000"
    ):
        solver.solve()
    x = cp.Symbol("x", 1_000_000)
    huge = cp.Problem(cp.least_squares(x - 1)).compile(target="cpu", options={"linear_solver": "qr"})
    with pytest.raises(cp.DeviceError, match=r"needs [\d,]{18} bytes, and the host has"):
        huge.solve()


def test_names_stay_text():
    x = cp.Symbol('a"\\$_{b', 2)
    problem = cp.Problem(cp.sqrt(x[0] ** 2 + 1e-9) / x[1], [x[0] >= 0.5 * x[1]])
    assert re.findall(r'label="((?:[^"\\]|\\.)*)"', problem.to_dot()).count('a\\"\\\\$_{b (2,)') == 1
    name = r"\mathrm{a???\_?b}"
    assert problem.objective._repr_latex_() == (
        rf"$\frac{{\sqrt{{{{{{{name}}}_{{0}}}}^{{2}} + 1 \cdot 10^{{-9}}}}}}{{{{{name}}}_{{1}}}}$"
    )
    assert r"\text{subject to}" in problem._repr_latex_()
    assert "kernel0" in (source := problem.compile(target="numpy").source()) and x.name not in source


@pytest.mark.lowest
def test_pictures(tmp_path):
    pytest.importorskip("matplotlib")
    x, p = cp.Symbol("$x", 2), cp.Parameter("p", value=[1.0, 100])
    problem = cp.Problem((x[0] - p[0]) ** 2 + p[1] * (x[1] - x[0] ** 2) ** 2, [x @ x <= 1])
    result, path = (solver := problem.compile()).solve(), tmp_path / "a.png"
    np.testing.assert_array_equal(result.plot(path).axes[0].lines[0].get_ydata(), result.history.cost)
    assert len(cp.plots.iterates(solver, path).axes[0].lines[0].get_xdata()) == result.nit + 1
    assert cp.plots.sparsity(problem, path).axes[0].get_title() == "Hessian: 4 entries"
    shown = cp.plots.sensitivity(result, x, p, path).axes[0].images[0].get_array()
    np.testing.assert_array_equal(shown, result.sensitivity(x, p))
    assert path.read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, encoding="utf-8": (tmp_path / "caspar.yaml").write_bytes(text.encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_arguments_override_the_environment_which_overrides_the_file(configure, monkeypatch, encoding):
    configure(
        "compiler:\r\n  target: numpy\r\n  method: lbfgs\r\n"
        "runtime:\r\n  max_iter: 2 # few\r\n  tol: 1e-3\r\n  memory_limit: 2 GiB\r\n",
        encoding,
    )
    x = cp.Symbol("x", 2)
    problem = cp.Problem((x[0] - 1) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2)
    solver = problem.compile()
    assert (solver.target, solver.method, solver.options) == ("numpy", "lbfgs", {"memory_limit": 2**31})
    assert "max_iter = 2" in (message := solver.solve().message) and "tol 0.001" in message
    monkeypatch.setenv("CASPAR_MAX_ITER", "3")
    monkeypatch.setenv("CASPAR_METHOD", "trust-region")
    assert (problem.solve().nit, problem.solve().method) == (3, "trust-region")
    assert (problem.solve(max_iter=4).nit, problem.solve(method="auto").method) == (4, "lm")


def test_settings_under_their_other_names(configure, monkeypatch):
    configure(
        "compiler:\n  max_kernel_size: 256\n  sparsity_threshold: 0.1\n"
        "runtime:\n  memory_pool_size: 1024MB\n  max_iterations: 2\n"
    )
    x = cp.Symbol("x", 2)
    problem = cp.Problem((x[0] - 1) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2)
    solver = problem.compile(target="numpy")
    assert solver.options == {"block_size": 256, "sparsity_threshold": 0.1, "memory_limit": 1024 * 10**6}
    assert solver.solve().nit == 2
    monkeypatch.setenv("CASPAR_MAX_ITER", "3")
    assert problem.solve(target="numpy").nit == 3
    monkeypatch.setenv("CASPAR_MAX_ITERATIONS", "3")
    with pytest.raises(cp.ModelError, match="CASPAR_MAX_ITERATIONS: max_iter and max_iterations"):
        problem.compile()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("compiler:\n  targt: cpu", ":2: Unknown setting 'targt'. Did you mean 'target'"),
        ("runtime:\n  tol: 0,5", ":2: tol must be a number"),
        ("runtime:\n  tol: 1\n  tol: 2", ":3: tol must have one value"),
        ("runtime:\n  max_iter: 1\n  max_iterations: 1", ":3: max_iter and max_iterations are one setting"),
        ("compiler:\n  max_kernel_size: 100", ":2: max_kernel_size must be a multiple of 32"),
        ("runtime:\n  memory_pool_size: 1024", ":2: memory_pool_size must be a size with its unit"),
        ("compiler:\n  sparsity_threshold: 10", ":2: sparsity_threshold must be a density, from 0 to 1"),
        ("target: cpu", ":1: Unknown section"),
        ("runtime:\n\ttol: 1", ":2: this is not YAML"),
        ("compiler:\n  dtype: float16", ":2: Unknown dtype"),
    ],
)
@pytest.mark.lowest
def test_a_bad_file_names_its_line(configure, text, cause):
    configure(text)
    with pytest.raises(cp.FormatError, match=cause):
        cp.Problem(cp.Symbol("x") ** 2).compile()


def test_rows_that_a_product_joins_count_as_full():
    matrix, w, b = np.random.default_rng(0).normal(size=(200, 40)), cp.Symbol("w", 40), cp.Symbol("b")
    solver = cp.Problem(cp.least_squares(matrix @ w + b - 1)).compile(target="numpy")
    assert "Jacobian 200 x 41 with 8,200 entries (100.00%)" in solver.explain()
