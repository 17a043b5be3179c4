"""Executables in the cache. A hit must be taken whenever it is right, and never when it is stale."""

import enum
import json
import subprocess
import sys
from functools import partial
from uuid import uuid4

import numpy as np
import pytest

import caspar as cp
from caspar.backends import cache
from caspar.model.key import ModelKey
from caspar.solvers import build, staging

T = np.linspace(0, 1, 40)


@pytest.fixture
def stagings(monkeypatch):
    """The recipes that have been staged. No other run's executables are seen, though its binaries are."""
    staged, stage = [], staging.stage
    monkeypatch.setattr(build, "_source_digest", partial(str, uuid4()))
    monkeypatch.setattr(staging, "stage", lambda recipe, place: staged.append(recipe) or stage(recipe, place))
    return staged


def line(y, t=T):
    b = cp.Symbol("b", 2)
    return cp.Problem(cp.least_squares(b[0] + b[1] * t - y))


def test_other_data_of_the_same_shapes_is_a_hit(stagings):
    for k in range(3):
        t, y = T ** (k + 1), np.cos(k + 3 * T)
        np.testing.assert_allclose(line(y, t).solve(target="cpu").x, np.polyfit(t, y, 1)[::-1])
    assert len(stagings) == 1


def test_arrays_that_were_merged_must_still_be_equal(stagings):
    def solve(first, second):
        b = cp.Symbol("b", 2)
        found = cp.Problem(cp.least_squares(b[0] * first + b[1] * cp.sin(second) - 1)).solve(target="cpu").x
        np.testing.assert_allclose(found, np.linalg.lstsq(np.c_[first, np.sin(second)], np.ones(40))[0], rtol=1e-6)

    solve(T, T)
    solve(2 * T, 2 * T)
    assert len(stagings) == 1
    solve(T, T**2)
    assert len(stagings) == 2


def test_arrays_that_have_become_equal_are_merged(stagings):
    b = cp.Symbol("b")
    methods = [cp.Problem((b * T - 1) @ (b * other - 1)).compile(target="cpu").method for other in (T + 1, T.copy())]
    assert methods == ["trust-region", "lm"]


def test_an_index_can_make_a_model_impossible(stagings):
    x = cp.Symbol("x", 50, lower=np.r_[-5, np.ones(49)], upper=np.r_[-1, np.full(49, 9)])
    cp.Problem(cp.least_squares(cp.log(x[np.arange(1, 41)]))).compile(target="cpu")
    with pytest.raises(cp.ModelError, match="never be defined"):
        cp.Problem(cp.least_squares(cp.log(x[np.arange(40)]))).compile(target="cpu")


def test_guarded_data_does_not_fill_the_cache(stagings, monkeypatch, empty_cache):
    monkeypatch.setattr(build, "MOST_VARIANTS", 2)
    for k in range(1, 5):
        b = cp.Symbol("b")
        cp.Problem(cp.Sum((T + k) * (b - T) ** 2)).compile(target="cpu")
    assert len(stagings) == 4 and sum(path.suffix == ".executable" for path in cache.entries()) == 1 + 2


def test_reports_are_of_the_program_that_was_compiled():
    x, ends = (
        cp.Symbol("x", 3000),
        cp.Parameter("ends", value=np.c_[np.arange(9000) % 2999, np.arange(9000) % 2999 + 1]),
    )
    solver = cp.Problem(cp.least_squares(cp.sin(x[ends[:, 0]] - x[ends[:, 1]]) - 0.1)).compile(target="cpu")
    ends.value = np.random.default_rng(0).integers(3000, size=(9000, 2))
    assert f"Linear solver: {solver.solve(max_iter=0).linear_solver}," in solver.explain()


def test_a_profiled_solve_of_cones_has_its_sensitivity():
    w, p = cp.Symbol("w", 3), cp.Parameter("p", value=[3.0, 4, 1])
    solver = cp.Problem(cp.Sum((w - p) ** 2), [cp.norm(w[:2]) <= w[2] / 2]).compile(target="numpy")
    with cp.profiler.profile():
        profiled = solver.solve()
    np.testing.assert_allclose(profiled.sensitivity(w[2], p), [0.24, 0.32, 0.8], atol=1e-6)


def test_folded_data_bounds_and_indices_are_never_stale(stagings):
    """A short array is folded into the code. The others are read by set-up, or decide the matrix's pattern."""
    rng = np.random.default_rng(0)
    for goal in ([1.0, 2, 3], [1.0, 2, 3], [3.0, 0, -1]):
        lower, order = rng.uniform(-1, 1, 90), rng.permutation(90)
        x, z = cp.Symbol("x", 3), cp.Symbol("z", 90, lower=lower)
        cost = sum((x[k] - cp.asexpr(goal)[k]) ** 2 for k in range(3)) + cp.Sum(z**2)
        result = cp.Problem(cost, [2 * z[order[:40]] >= 1]).solve(target="cpu", tol=1e-10)
        expected = np.maximum(lower, np.where(np.isin(range(90), order[:40]), 0.5, 0))
        np.testing.assert_allclose(result.x, [*goal, *expected], atol=1e-6)
    assert len(stagings) == 2


def model(
    power=2.0,
    rows=40,
    loss=None,
    fixed=None,
    lower=None,
    retract=None,
    source="x * x",
    name="x",
    index=0,
    sense="le",
    **problem,
):
    kernel = cp.CustomKernel("f", f"double f(double x) {{ return {source}; }} double g(double x) {{ return 1; }}", "g")
    x = cp.Symbol(name, 2, fixed=fixed, lower=lower)
    u = cp.Symbol("u", 2, manifold=cp.Manifold(2, 1, retract or (lambda u, d: u + d * np.array([1.0, 2]))))
    cost = cp.least_squares(x[0] * np.ones(rows) ** 2 - kernel(x[1]) ** power, loss=loss) + u[0]
    row = x.sum() <= 1 if sense == "le" else x.sum() == 1
    return cp.Problem(cost, [row, x[[index]] <= 5], **problem)


CHANGES = {
    "number": {"power": 3.0},
    "size": {"rows": 41},
    "loss": {"loss": cp.Huber(1.0)},
    "scale of a loss": {"loss": cp.Huber(2.0)},
    "closure of a loss": {"loss": lambda s: cp.log1p(s)},
    "fixed": {"fixed": [True, False]},
    "other fixed": {"fixed": [False, True]},
    "bound": {"lower": 0},
    "other bound": {"lower": 1},
    "entries of a bound": {"index": 1},
    "sense": {"sense": "eq"},
    "retraction": {"retract": lambda u, d: u - d * np.array([1.0, 2])},
    "data of a retraction": {"retract": lambda u, d: u + d * np.array([1.0, 3])},
    "custom source": {"source": "x + x"},
    "name": {"name": "y"},
    "name from an enumeration": {"name": enum.StrEnum("Names", ["z"]).z},
    "maximize": {"maximize": True},
}


def test_whatever_changes_the_code_changes_the_key():
    def digest(settings=None, **change):
        return ModelKey(model(**change)._formulation(), settings).digest

    digests = [
        digest(),
        digest({"method": "lm"}),
        digest({"method": "lbfgs"}),
        *(digest(**x) for x in CHANGES.values()),
    ]
    assert len(set(digests)) == len(digests) and digest() == digests[0]


def test_a_cheaper_formula_for_derivatives_changes_the_key():
    def digest(slope):
        class Line(cp.Manifold):
            def nudge(self, x, step):
                return x + slope * step

        x = cp.Symbol("x", 1, manifold=Line(1, 1, lambda x, step: x + step))
        return ModelKey(cp.Problem(x[0] ** 2)._formulation(), None).digest

    assert digest(1) == digest(1) != digest(2)


def test_settings_the_compiler_and_the_source_are_part_of_the_key(stagings, monkeypatch):
    def compiles(**settings):
        before = len(stagings)
        line(T).compile(target="cpu", **settings)
        return len(stagings) > before

    assert compiles() and not compiles() and not compiles(options={"threads": 1})
    assert compiles(dtype="float32") and compiles(options={"linear_solver": "qr"}) and compiles(method="lm")
    monkeypatch.setattr("caspar.backends.cpu.Cpu.fingerprint", lambda self: ["another compiler"])
    assert compiles() and not compiles()
    monkeypatch.setattr(build, "_source_digest", partial(str, uuid4()))
    assert compiles()


def test_entries_that_are_damaged_or_gone_are_built_again(empty_cache):
    for harm in (lambda path: None, lambda path: path.write_bytes(path.read_bytes()[:-9])):
        for suffix in (".executable", ".so"):
            for path in sorted(cache.entries(), key=lambda path: path.stat().st_size):
                if path.suffix == suffix:
                    harm(path)
                    break
            assert np.allclose(line(2 * T).solve(target="cpu").x, [0, 2])


SCRIPT = """
import enum
import json, sys, numpy as np, caspar as cp
x, p = cp.Symbol("x", (20, 2), lower=-9), cp.Parameter("p", value=2.0)
rows = cp.least_squares(x - p) + cp.least_squares(cp.diff(x, axis=0))
problems = [(cp.Problem(rows), "lm"), (cp.Problem(rows), "lbfgs"), (cp.Problem(rows, [cp.norm(x[0]) <= 1]), "auto")]
costs = [problem.solve(target="cpu", method=method).cost for problem, method in problems]
print(json.dumps([costs, [name for name in sys.modules if name.startswith(("caspar.", "scipy"))]]))
"""


def test_a_hit_in_another_process_imports_no_compiler():
    first, (costs, modules) = (json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT])) for _ in range(2))
    heavy = ("caspar.compiler.lower", "caspar.compiler.autodiff", "caspar.compiler.codegen", "caspar.backends.writer")
    assert costs == first[0] and not [name for name in modules if name.startswith(heavy)]
