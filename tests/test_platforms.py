"""The branches for Windows and macOS, as far as Linux can take them; and the conda recipe."""

import os
import re
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import caspar
from caspar import system
from caspar.backends.cpu import toolchain
from caspar.linalg.sparse import analysis, plan

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux stands in for the others")

#: What those systems have and Linux lacks.
CALLS = """
#include <string.h>
int GlobalMemoryStatusEx(long long *status) { return status[1] = (int)status[0] == 64 ? 1ll << 33 : 0, 1; }
int sysctlbyname(const char *name, char *value, size_t *size, void *next, size_t length) {
  return !strncpy(value, strcmp(name, "machdep.cpu.brand_string") ? "" : "Apple M2", *size);
}
"""
AS_IF = """if True:
    import _ctypes, ctypes, os, random, signal, subprocess, sys, types
    import concurrent.futures.thread, numpy as np
    from caspar import system

    system.sys = pretence = types.SimpleNamespace(platform=sys.argv[1], prefix=sys.prefix)
    calls = ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL)
    del os.sched_getaffinity, os.RTLD_DEEPBIND
    if pretence.platform == "win32":
        ctypes.windll, _ctypes.FreeLibrary = types.SimpleNamespace(kernel32=calls), _ctypes.dlclose
        sys.modules["fcntl"] = None
        del os.register_at_fork, os.fork, os.sysconf, os.sched_yield, os.getuid, signal.SIGKILL, _ctypes.dlclose
    import caspar as cp
    from caspar.backends.cpu import toolchain

    toolchain.sys = pretence
    solver = cp.Problem((cp.Symbol("x") - 3) ** 2).compile(target="cpu")
    system.yield_thread()
    print(solver.solve().x.round(9), solver.solve_batch([[0], [1]]).success.all(), toolchain.processor())
    print(solver.explain().available_bytes)
"""


@pytest.mark.parametrize(("platform", "processor"), [("win32", "AMD64 Family 25"), ("darwin", "Apple M2")])
def test_a_solve_with_only_the_calls_of(platform, processor, tmp_path):
    (calls := tmp_path / "calls.so").write_bytes(toolchain.build(toolchain.compiler(), CALLS).content())
    (copies := tmp_path / "caspar-libraries").mkdir()
    for name, age in (("left.dll", 3600), ("loading.dll", 0)):
        (copies / name).touch()
        os.utime(copies / name, (time.time() - age,) * 2)
    settings = os.environ | {"PROCESSOR_IDENTIFIER": "AMD64 Family 25", "TMPDIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", AS_IF, platform, calls], env=settings, text=True)
    assert printed.startswith(f"[3.] True {platform} {processor} ")
    assert int(printed.split()[-1]) == (2**33 if platform == "win32" else system.memory_bytes())
    assert (copies / "loading.dll").exists() and (copies / "left.dll").exists() == (platform != "win32")


def test_only_one_file_makes_calls_that_some_system_lacks():
    calls = r"\b(fcntl|msvcrt|dlclose|windll|c_u?long\b|\.SIGKILL|os\.(register_at|fork|sched_|sysconf|getuid))"
    source = Path(caspar.__file__).parent
    found = [path.name for path in source.rglob("*.py") if re.search(calls, path.read_text("utf-8"))]
    assert found == ["system.py"]


def test_the_choice_of_a_compiler(monkeypatch, tmp_path):
    pytest.importorskip("ziglang")
    (cc := tmp_path / "bin" / "cc").parent.mkdir()
    cc.touch(0o755)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    for platform, name in (("linux", "cc"), ("darwin", "zig"), ("win32", "zig")):
        for module in (system, toolchain):
            monkeypatch.setattr(module, "sys", SimpleNamespace(platform=platform, prefix=str(tmp_path)))
        assert Path(toolchain.compiler()[0]).name == name
    monkeypatch.setenv("CC", r'"C:\Program Files\clang.exe" -IC:\include')
    assert toolchain.compiler() == [r"C:\Program Files\clang.exe", r"-IC:\include"]


def test_a_mesh_is_ordered_without_metis(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    monkeypatch.setattr(analysis, "DISSECTION_COST", 0)
    grid = np.arange(100, dtype=np.int32).reshape(10, 10)
    rows, columns = np.append(grid[1:], grid[:, 1:]), np.append(grid[:-1], grid[:, :-1])
    fronts = analysis.analyse(100, rows, columns, np.arange(100), plan.WARPS)
    assert sorted(fronts.order) == list(range(100)) and fronts.entries.sum() < 5050 / 2  # half of a dense factor


def test_the_conda_recipe_keeps_step():
    recipe = yaml.safe_load((ROOT / "conda/recipe.yaml").read_bytes())
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project, needs = settings["project"], recipe["requirements"]
    assert recipe["package"] == {"name": project["name"], "version": caspar.__version__}
    assert recipe["build"]["python"]["entry_points"] == [" = ".join(script) for script in project["scripts"].items()]
    by_pip = dict(need.partition(";")[0].split(">=") for need in project["dependencies"])
    by_pip["libopenblas"] = by_pip.pop("scipy-openblas32").rsplit(".", 2)[0]
    by_pip["python"] = project["requires-python"].removeprefix(">=")
    assert by_pip == dict(re.findall(r"(\S+) >=(\S+)", "\n".join(needs["run"])))
    assert {need.replace(">=", " >=") for need in settings["build-system"]["requires"]} <= set(needs["host"])
