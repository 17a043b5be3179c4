"""Saved solvers: they open elsewhere, they open for ever, and damage is refused."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import caspar as cp

VERSION_1 = Path(__file__).parents[1] / "saved" / "version1.caspar"


def everything():
    """A model with every kind of operation, array and manifold that the format has."""
    rng, rows = np.random.default_rng(0), cp.Parameter("rows", (None, 3), value=[[1.0, 2, 3], [0, 1, 1], [2, 0, 1]])
    circle = cp.Manifold(2, 1, lambda x, d: cp.cos(d[0]) * x + cp.sin(d[0]) * cp.stack([-x[1], x[0]]))
    x = cp.Symbol(
        "x", 8, value=np.linspace(0.5, 1, 8), lower=-np.inf, upper=cp.Parameter("top", value=3), fixed=np.arange(8) == 7
    )
    pose, ray = cp.SE3.symbol("pose"), cp.Symbol("ray", value=[1, 0], manifold=circle)
    frames = [
        cp.Symbol(name, value=np.eye(3, 2).ravel(), manifold=m)
        for name, m in (("s", cp.Sphere(6)), ("q", cp.Stiefel(3, 2)))
    ]
    matrix = 9 * np.eye(8) + cp.diag(x**2)
    cost = (
        cp.least_squares(cp.vmap(lambda row: pose @ row - 1.1 * row)(rows), cp.Huber(1.0))
        + cp.diff(rows, axis=0).mean()
    )
    cost += (
        cp.logdet(matrix)
        + cp.linsolve(matrix, x)[0]
        + cp.Sum((sparse.csr_array(np.eye(8)[::-1]) @ x.cumsum() - 2) ** 2)
    )
    cost += cp.interpolate(np.arange(6.0) ** 2, x[0], method="cubic") + cp.Sum(cp.Sum(x**3).grad(x)) - ray[1]
    cost += sum(cp.Sum((frame - rng.normal(size=6)) ** 2) for frame in frames) + cp.Sum(x.reshape(2, 4).T[[1, 2]] ** 2)
    problem = cp.Problem(-cost, [x[1] >= 0.1], maximize=True)
    problem.add_constraint(cp.norm(x[2:4]) <= 0.1, "ball")
    return problem, x


def test_a_saved_solver_gives_the_same_bits(tmp_path):
    (problem, x), path = everything(), tmp_path / "a.caspar"
    (solver := problem.compile(target="cpu", options={"threads": 1})).save(path)
    params = {"rows": np.eye(4, 3) + 1, "top": 2.0}
    ours, theirs = (loaded := cp.load(path)).solve(params=params), solver.solve(params=params)
    assert ours.success and loaded.options == {"threads": 1} and ours.multiplier("ball") == theirs.multiplier("ball")
    np.testing.assert_array_equal([*ours.x, *ours[x]], [*theirs.x, *theirs[x]])


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_version_1_opens_in_another_process(target):
    code = f"import caspar; r = caspar.load({str(VERSION_1)!r}, target={target!r}).solve(); print(r.success * r.cost)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert float(printed) == pytest.approx(-27.9804574915, rel=1e-8)


def test_source_needs_trust(tmp_path):
    cube = cp.CustomKernel(
        "f", "double f(double x) { return x * x * x; } double g(double x) { return 3 * x * x; }", "g"
    )
    cp.Problem((cube(cp.Symbol("x", value=1.0)) - 8) ** 2).compile(target="numpy").save(path := tmp_path / "a")
    with pytest.raises(cp.FormatError, match="trust=True"):
        cp.load(path)
    assert cp.load(path, trust=True).solve().x == pytest.approx(2)


def rewritten(path, change):
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(
                name, json.dumps(change(json.loads(old.read(name)))) if name.endswith("json") else old.read(name)
            )
    return path


@pytest.mark.lowest
def test_damaged_and_foreign_files_are_refused(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "a"
    for content in (b"", whole[: len(whole) // 2], whole[:-1], whole[:99] + b"x" + whole[100:], b"\x80\x04N."):
        path.write_bytes(content)
        with pytest.raises(cp.FormatError, match="no saved solver"):
            cp.load(path)
    np.savez(tmp_path / "b.npz", a=1)
    for foreign, cause in [
        (lambda: tmp_path / "b.npz", "no saved solver"),
        (lambda: tmp_path / "missing", "No such file"),
        (lambda: rewritten(path, lambda index: index | {"version": 3}), "newer Caspar"),
        (lambda: rewritten(path, lambda index: index | {"table": index["table"][1:]}), "damaged"),
    ]:
        with pytest.raises(cp.FormatError, match=cause):
            cp.load(foreign())
    with pytest.raises(cp.FormatError, match="limit of 100 bytes"):
        cp.load(VERSION_1, max_bytes=100)


def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    solver, path = cp.Problem(cp.Sum((cp.Symbol("x", 2) - [1, 2]) ** 2)).compile(target="numpy"), tmp_path / "a"
    path.write_text("earlier")

    def full(*args, **settings):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", full)
    with pytest.raises(OSError, match="No space"):
        solver.save(path)
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]
