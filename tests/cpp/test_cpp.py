"""Models written in C++, under AddressSanitizer and UBSan, against the same in Python and against known answers."""

import os
import re
import shutil
import subprocess
import sysconfig
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special
from scipy.spatial.transform import Rotation

import caspar as cp
from benchmarks.cpp import models
from caspar import cpp

ROOT, EIGEN = Path(__file__).parents[2], Path(os.environ.get("EIGEN3_INCLUDE_DIR", "/usr/include/eigen3"))
VERSION_2 = ROOT / "tests/saved/version2.caspar"
INCLUDE = cpp.PKG_CONFIG_PATH.parents[1] / "include"
COMPILER = shutil.which("caspar", path=sysconfig.get_path("scripts")) or shutil.which("caspar")
pytestmark = pytest.mark.skipif(not (shutil.which("g++") and EIGEN.exists() and COMPILER), reason="needs g++ and Eigen")


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """Workers share it, as it takes long to build."""
    import fcntl

    base = tmp_path_factory.getbasetemp()
    path = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cases"
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += [f"-I{INCLUDE}", f"-I{ROOT / 'examples/cpp'}", "-isystem", EIGEN]
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            subprocess.run(["g++", *flags, Path(__file__).with_name("cases.cpp"), "-o", path], check=True)
    return path


@pytest.fixture
def output(program, tmp_path):
    def output(*arguments, **environment):
        # The driver of a GPU maps memory where the sanitizer would keep a gap.
        environment = os.environ | {"CASPAR_COMPILER": COMPILER, "ASAN_OPTIONS": "protect_shadow_gap=0"} | environment
        done = subprocess.run([program, *map(str, arguments)], env=environment, cwd=tmp_path, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b""), done.stderr.decode()
        return done.stdout.decode(errors="replace")

    return output


@pytest.fixture
def run(output):
    def value(text):
        try:
            return np.array(text.split(), float)
        except ValueError:
            return text

    def run(*arguments, **environment):
        lines = (line.partition(" ") for line in output(*arguments, **environment).splitlines())
        return {name: value(text) for name, _, text in lines}

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def native(request, monkeypatch):
    monkeypatch.setenv("CASPAR_TARGET", request.param)
    return request.param


def expected_formulas():
    v, p = np.array([0.3, -0.2, 0.5]), np.array([[1.0, 2], [3, 4], [5, 6]])
    m, wide = np.array([[2, 0.1, 0.3], [0.2, 3, 0.4], [0.5, 0.6, 4]]), np.array([[1.0, 2, 3], [4, 5, 6]])
    poses, join, norm = cp.SE3([[1, 2, 3, 0, 0, 3, 4], [0, 1, 0, 1, 2, 2, 4]]), np.hstack, np.linalg.norm
    turn, value = cp.SO3.exp(v), cp.evaluate
    similarity = cp.Sim3.from_parts(turn, v, 2.0)
    waves = [np.sin, np.cos, np.tan, np.asin, np.acos, np.atan, np.sinh, np.cosh, np.tanh, np.asinh]
    losses = [(p, None), (p, cp.Huber(2)), (p, cp.Cauchy(v + 1)), (v, cp.SoftL1()), (p, cp.Tukey(6))]
    yield "arithmetic", (1 - v) * v / 2 - v + 2**v + v**3
    yield "waves", [*(f(v) for f in waves), np.acosh(v + 2), np.atanh(v)]
    powers = [np.exp(v), np.expm1(v), np.log(v + 1), np.log1p(v), np.log10(v + 1), np.sqrt(v + 1), special.erf(v)]
    yield "powers", [*powers, np.hypot(v, 2), np.atan2(v, -1)]
    yield "kinks", np.c_[abs(v), np.sign(v), np.floor(v), np.ceil(v), v.clip(max=0), v.clip(0), [0.3, -1, -1]]
    yield "chosen", [1, 1, 2]
    yield (
        "reductions",
        join([m.sum(), m.sum(0), p.mean(1), norm(v), norm(p, axis=1), m.max(1), -0.2, special.logsumexp(v)]),
    )
    yield "products", join([m @ v, v @ p, m @ p[:, 1], v @ v, np.cross(v, m[0]), v[1] * p[0], m[2] * v])
    inverse, determinant = np.linalg.inv(m), np.linalg.det(m)
    yield "algebra", join([inverse @ v, inverse[0], determinant, 2 * np.log(determinant), 9, [2, 3, 4], [0, -0.2, 0]])
    yield "indices", [0.4, 0.2, 0.5, 0.5, 0.3, 0.5, -0.2, 0.5, 0.6, 0.1, 4, 5, 6]
    products = [wide @ v, wide[1] + v, 2 * wide.T @ p[0], wide @ v, [1.3, -0.6]]
    yield "containers", join([*products, wide[0] * v, wide[0, ::-1] - v, 0.8])
    yield "of_expressions", join([np.cross(v, v[::-1]), v @ v, 2.8])
    yield "mapped", p * v[:, None] + v[0]
    parts = [(poses[0].inverse() @ poses[1]).log(), poses[1] @ v, poses[1].translation, poses[0].matrix()[1]]
    parts += [poses[1].rotation.log(), poses[1] @ wide[1], (poses[0] @ poses[0]).log()]
    yield "poses", join([*map(value, parts)])
    parts = [cp.SE2.exp(v) @ p[0], cp.SO2.exp(v[:1]) @ p[1], similarity.log(), similarity.scale]
    parts += [cp.SE3.from_parts(turn, v).log()]
    yield "groups", join([Rotation.from_quat([0, 0, 3, 4]).apply(v), v, *map(value, parts)])
    yield "losses", [value(cp.least_squares(*pair)) for pair in losses]
    yield "looped", ((np.tile(v, 4) - 0.5 * np.arange(12)) ** 2).sum()


def formulas_in(path, side=0):
    """Without compiling them."""
    from caspar.model.saving import archive
    from caspar.model.saving.decoding import Decoder

    index, arrays = archive.read(path, np.inf)
    decoder = Decoder(index["table"], arrays)
    return [decoder.value(condition).args[side] for condition, *_ in index["constraints"]]


@pytest.mark.parametrize("path", ["saved.caspar", VERSION_2], ids=["written now", "stored"])
def test_formulas_have_numpys_shapes_and_values(run, tmp_path, path):
    shapes = run("formulas", "saved.caspar")
    assert zipfile.ZipFile(tmp_path / path).testzip() is None
    for formula, (name, expected) in zip(formulas_in(tmp_path / path), expected_formulas(), strict=True):
        assert tuple(shapes[name]) == formula.shape == np.shape(expected), name
        np.testing.assert_allclose(cp.evaluate(formula), expected, rtol=1e-13, atol=1e-15, err_msg=name)


def test_products_are_eigens(run, tmp_path):
    run("products", path := tmp_path / "saved.caspar")
    for formula, expected in zip(formulas_in(path), formulas_in(path, 1), strict=True):
        np.testing.assert_allclose(cp.evaluate(formula), cp.evaluate(expected), atol=1e-14, strict=True)


def scene(seed, noise=0.5):
    rng = np.random.default_rng(0)
    cameras = np.c_[rng.normal(0, 0.05, (6, 3)), rng.normal(0, 2, (6, 3)), np.tile([800, 0, 0], (6, 1))]
    points, (i, j) = rng.normal([0, 0, -15], 2, (60, 3)), np.indices((6, 60)).reshape(2, -1)
    pixels = cp.evaluate(cp.vmap(models.reprojection)(cameras[i], points[j], np.zeros((360, 2))))
    rng = np.random.default_rng(seed)
    points, pixels = rng.normal(points, 0.05), rng.normal(pixels, noise)
    return SimpleNamespace(cameras=cameras, points=points, camera_index=i, point_index=j, pixels=pixels)


def test_bundle_adjustment_gives_pythons_answer_and_new_data_need_no_compiler(run, tmp_path, native):
    from scipy.optimize import least_squares

    free = np.ones((6, 9), bool)
    free[0] = free[:, 6:] = free[1, 3] = False
    for seed, disabled in ((1, ""), (2, "1")):
        models.write_bal(tmp_path / "scene", bal := scene(seed))
        found = run("adjust", "scene", CASPAR_JIT_DISABLE=disabled)
        cameras, points = found["cameras"].reshape(6, 9), found["points"].reshape(-1, 3)
        assert (found["result.status"], found["result.target"]) == ("converged", native)
        assert (cameras[~free] == bal.cameras[~free]).all()

        def residuals(x, bal=bal):
            (moved := bal.cameras.copy())[free] = x[180:]
            camera, point = moved[bal.camera_index], x[:180].reshape(-1, 3)[bal.point_index]
            local = Rotation.from_rotvec(camera[:, :3]).apply(point) + camera[:, 3:6]
            errors = -800 * local[:, :2] / local[:, 2:] - bal.pixels
            length = np.linalg.norm(errors, axis=1, keepdims=True)
            return (errors * np.sqrt(np.where(length > 1, 2 * length - 1, length**2)) / length).ravel()

        assert found["result.cost"] == pytest.approx(
            least_squares(residuals, np.r_[points.ravel(), cameras[free]]).cost
        )


def test_a_controller_gives_pythons_forces(run, native):
    found, solver = run("control"), models.controller().compile("cpu", method="sqp")
    state, plan, forces = models.HANGING, solver.solve(), []
    assert found["first.status"] == "converged" and found["first.cost"] == pytest.approx(plan.cost, 1e-8)
    for _ in range(30):
        forces.append(plan["u"][0])
        state = models.step(state, forces[-1])
        plan = solver.solve(params={"now": state}, warm_start=plan.shifted(), max_iter=1)
    np.testing.assert_allclose(found["forces"], forces, atol=1e-5)
    assert found["last.target"] == native and found["last.message"].startswith(
        ("Stopped at max_iter = 1;", "Converged")
    )


def test_two_threads_model_and_solve_at_once(run, native):
    rates = 1 + np.arange(2)[:, None] + 0.1 * np.arange(20)
    np.testing.assert_allclose(run("threads")["rates"], rates.ravel(), rtol=1e-7)


@pytest.mark.cuda
def test_the_settings_of_a_gpu(run, tmp_path):
    found = run("gpu")
    assert found["result.target"] == "cuda" and found["x"] == pytest.approx([1, 1], abs=1e-6)
    assert "memory_limit" in found["small"] and "no GPU 99" in found["missing"]


def test_the_cache(run, tmp_path, monkeypatch):
    """A folder of its own, with the binaries that other tests have left."""
    run("decay", 1)
    cache = shutil.copytree(os.environ["CASPAR_CACHE_DIR"], tmp_path / "a cache", ignore=only_binaries)
    monkeypatch.setenv("CASPAR_CACHE_DIR", str(cache))
    (counter := tmp_path / "it's a; $compiler").write_text(
        f'#!/bin/sh\necho >> "{tmp_path}/runs"\nexec "{COMPILER}" "$@"\n'
    )
    counter.chmod(0o755)

    def compiles(rate, **environment):
        (runs := tmp_path / "runs").write_text("")
        assert run("decay", rate, CASPAR_COMPILER=str(counter), **environment)["rate"] == pytest.approx(rate)
        return len(runs.read_text())

    assert "CASPAR_JIT_DISABLE" in run("decay", 1, CASPAR_JIT_DISABLE="1")["error"]
    assert "was not found" in run("decay", 1, CASPAR_COMPILER="", PATH="")["error"]
    assert (compiles(1), compiles(2), compiles(3, CASPAR_JIT_DISABLE="1")) == (1, 0, 0)
    assert run("decay", 4, CASPAR_COMPILER="", PATH="")["rate"] == pytest.approx(4)
    entry = max(cache.glob("*.artefact"), key=lambda path: path.stat().st_size)
    (damaged := bytearray(entry.read_bytes()))[len(damaged) // 2] ^= 1
    entry.write_bytes(damaged)
    assert (compiles(1), compiles(1)) == (1, 0)
    os.utime(counter, (0, 0))  # as after an upgrade
    assert compiles(1) == 1
    (tmp_path / "caspar.yaml").write_text("runtime:\n  max_iterations: 1\n")
    assert run("decay", 2)["result.iterations"] == 1
    assert cp.runtime.clear_cache() and not any(cache.iterdir())


def only_binaries(folder, names):
    """What `copytree` is to leave out: all but the libraries that were built last."""
    libraries = sorted((x for x in names if x.endswith(".so")), key=lambda x: os.path.getmtime(Path(folder, x)))
    return set(names) - set(libraries[-200:])


def test_values_hold_for_a_call_or_until_they_are_set(run):
    found = run("values")
    expected = {"first": [0.25, 2, 0], "given": [1, 5, 7], "again": [0.25, 2, 0], "set": [2, 9, -1]}
    for name, x in (expected | {"reordered": [2.5, 9, -1]}).items():
        np.testing.assert_allclose(found[name], x, atol=1e-7, err_msg=name)
    assert found["nan.status"] == "not_finite" and "entry 1 of 'goal'" in found["nan.message"]


def test_a_shift_is_compiled_when_it_is_asked_for(run):
    np.testing.assert_allclose(run("shift")["x"], [*range(2, 12), 11, 11], atol=1e-7)


def test_a_dense_regression(run, native):
    np.testing.assert_allclose(run("regression")["x"], np.ones(80), atol=1e-8)


def test_negative_weights_in_data_choose_another_method(run):
    found = run("signs")
    assert found["result.status"] == "converged" and found["result.cost"] == pytest.approx(-4)


def test_a_saddle_among_blocks_is_no_success(run):
    found = run("saddle")
    assert found["result.status"] == "converged" and found["result.cost"] < 1e-12


@pytest.mark.slow
def test_float64_takes_over_where_float32_stalls(run):
    found = run("escalate")
    assert found["float32.status"] == found["float64.status"] == "converged"
    assert found["float32.cost"] == pytest.approx(found["float64.cost"], 1e-11)


def test_errors_point_at_the_users_line(output):
    lines = output("errors").splitlines()
    assert len(lines) == 19 and [line for line in lines if not line.startswith("here ")] == []


def test_names_stay_text(output, tmp_path):
    name = 'a"; $(touch x) \\ é\n'
    graph = output("text", name, "model.caspar")
    assert graph.startswith("digraph") and r'[label="a\"; $(touch x) \\ é\n", shape=box' in graph
    result = cp.load(tmp_path / "model.caspar", target="numpy").solve()
    assert result.success and result[name] == pytest.approx(2)
    output("text", os.fsdecode(b"caf\xe9"), "model.caspar")
    assert cp.load(tmp_path / "model.caspar", target="numpy").variables[0].name.startswith("caf")
    assert [x.name for x in tmp_path.iterdir()] == ["model.caspar"]


def test_a_long_chain_needs_no_deep_stack(run):
    assert run("deep")["entries"] == 100_001


def test_the_format_lists_every_call():
    from caspar.model.saving.calls import CALLS

    listed = re.findall(r"`([\w.]+)`", (ROOT / "docs/saved-format.md").read_text(encoding="utf-8"))
    assert {re.sub(r"\w+\.", "G.", name) for name in CALLS} <= set(listed)


@pytest.mark.parametrize("action", ["compile", pytest.param("run", marks=pytest.mark.slow)])
def test_the_manual_and_the_examples(action, tmp_path):
    """The first block is a program, and each other is the body of a function."""
    first, *bodies = re.findall(r"^```cpp\n(.*?)^```", (ROOT / "docs/cpp.md").read_text(encoding="utf-8"), re.M | re.S)
    programs = [first, *((ROOT / f"examples/cpp/{name}.cpp").read_text() for name in ("bundle_adjustment", "mpc"))]
    parts = ["#include <Eigen/Core>", *(text.replace("int main(", f"int main{k}(") for k, text in enumerate(programs))]
    blocks = "".join(f"{{\n{body}}}" for body in bodies)
    parts.append(f"int main() {{ using namespace caspar; {blocks} return main0() || main1(1, nullptr) || main2(); }}")
    (tmp_path / "all.cpp").write_text("\n".join(parts), encoding="utf-8")
    flags = ["-std=c++17", f"-I{INCLUDE}", f"-I{ROOT / 'examples/cpp'}", "-isystem", EIGEN]
    subprocess.run(["g++", *flags, *["-fsyntax-only"] * (action == "compile"), "all.cpp"], cwd=tmp_path, check=True)
    if action == "run":
        subprocess.run(["./a.out"], cwd=tmp_path, env=os.environ | {"CASPAR_COMPILER": COMPILER}, check=True)


def test_the_package_files_have_the_version():
    assert f"Version: {cp.__version__}\n" in (cpp.PKG_CONFIG_PATH / "caspar.pc").read_text()
