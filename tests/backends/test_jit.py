"""Under CASPAR_JIT_DISABLE, what is in the cache runs with no compiler, and nothing else does."""

import numpy as np
import pytest

import caspar as cp
from caspar.backends.cpu import native, toolchain
from caspar.backends.cuda import driver
from caspar.solvers import build


def forbidden():
    return pytest.raises(cp.CompileError, match=r"^This needs code that is not in the cache, and CASPAR_JIT_DISABLE")


def centre(c):
    x = cp.Symbol("x")
    return cp.Problem((x - c) ** 2).compile()


def test_the_cache_serves_a_machine_with_another_compiler_or_none(monkeypatch):
    assert centre(3).solve_batch([[0], [1]]).success.all()
    monkeypatch.setenv("CASPAR_JIT_DISABLE", "1")
    for compiler in (["false"], None):
        monkeypatch.setattr(toolchain, "find_compiler", lambda compiler=compiler: compiler)
        with monkeypatch.context() as patch:
            patch.setattr("caspar.solvers.staging.stage", None)
            solver = centre(3)
        assert solver.target == "cpu" and solver.solve().x == pytest.approx(3)
        np.testing.assert_allclose(solver.solve_batch([[0], [1]]).x, 3)
        with forbidden():
            centre(np.e)
    monkeypatch.setattr(build, "_source_digest", lambda: "another installation")
    assert centre(3).solve().x == pytest.approx(3)
    monkeypatch.setattr(toolchain, "processor", lambda: "another")
    with forbidden():
        centre(3)


def test_helpers_are_not_compiled_either(empty_cache, monkeypatch):
    monkeypatch.setenv("CASPAR_JIT_DISABLE", "true")
    monkeypatch.setattr(native, "_libraries", {})
    x = cp.Symbol("x", value=np.ones(3000))
    with forbidden():
        cp.Problem(cp.least_squares(cp.diff(x) - 1)).solve(target="numpy", options={"linear_solver": "ldlt"})
    with forbidden():
        cp.evaluate(cp.CustomKernel("thrice", "double thrice(double x) { return 3 * x; }")(x[0]))


def test_nvrtc_does_not_run(empty_cache, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    built = driver.build("__global__ void f() {}", "sm_90")
    monkeypatch.setenv("CASPAR_JIT_DISABLE", "1")
    assert driver.build("__global__ void f() {}", "sm_90") == built
    with forbidden():
        driver.build("__global__ void g() {}", "sm_90")


def test_how_the_switch_is_spelled(empty_cache, monkeypatch):
    for k, off in enumerate(("0", "False", "")):
        monkeypatch.setenv("CASPAR_JIT_DISABLE", off)
        assert toolchain.load(toolchain.build(toolchain.compiler(), f"int f(void) {{ return {k}; }}")).f() == k
    monkeypatch.setenv("CASPAR_JIT_DISABLE", "maybe")
    with pytest.raises(cp.ModelError, match="CASPAR_JIT_DISABLE must be true or false"):
        centre(3)
