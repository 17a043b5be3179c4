"""Compiled code as data: it is pickled without its binaries, and loaded again from the cache."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import caspar
from caspar.backends import cache
from caspar.backends.cpu import Cpu, toolchain
from caspar.backends.workspace import Workspace
from caspar.execution.data import Data
from caspar.ir.program.language import Procedure, Program, Var, parallel


def compiled(device):
    """Code that adds 0 + 1 + 2 + 3 to a variable, twice."""

    def add():
        with parallel(4) as i:
            total.add(i)

    with Program(device.lanes) as program:
        total, procedure = Var(), Procedure(add)
        procedure()
        procedure()
    return device.compile(program), total


def run(device, code, total):
    space = Workspace(code, device.memory(), Data({}).size)
    with space.memory.active():
        space.link(device.load(code))
    space.run()
    return space[total]


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_stored_code_loads_for_as_long_as_its_binaries_are_whole(backend, empty_cache):
    fresh = compiled(backend)
    stored = pickle.dumps(fresh)
    assert len(stored) < 2000 and b"statements" not in stored
    assert run(backend, *pickle.loads(stored)) == 12
    for damage in (lambda path: os.truncate(path, 100), os.unlink):
        damage(min(cache.entries()))
        toolchain.load.cache_clear()
        with pytest.raises(LookupError):
            backend.load(pickle.loads(stored)[0])
        assert run(backend, *fresh) == 12


def test_the_fingerprint_has_the_compiler_and_the_processor_but_not_the_threads(monkeypatch):
    def key(device):
        return device.fingerprint() + device.built_by()

    prints = [key(Cpu(1))]
    assert key(Cpu(2, memory_limit=10**6)) == prints[0]
    for name, value in {"find_compiler": ["cc", "-DX"], "simd_lanes": 2, "processor": "another"}.items():
        monkeypatch.setattr(toolchain, name, lambda value=value: value)
        prints.append(key(Cpu()))
    assert len(set(map(tuple, prints))) == 4


def test_loading_imports_no_writer_and_no_other_back_end():
    script = """if True:
        import pickle, sys
        from caspar.backends.choose import backend_for
        backend_for("auto", 0, {}, large=False).load(pickle.load(sys.stdin.buffer))
        print(*sys.modules)
        import caspar as cp
        assert cp.Problem((cp.Symbol("x") - 1) ** 2).solve().success
        print(*sys.modules)
    """
    code = pickle.dumps(compiled(Cpu())[0])
    loading, solving = subprocess.check_output([sys.executable, "-c", script], input=code).decode().splitlines()
    assert not re.findall(r"caspar\S*\.(?:writer|source|launches|schedule)\b|concurrent|subprocess", loading)
    assert not re.findall(r"\S*(?:cuda|cupy)\S*", solving)


def test_only_the_cuda_back_end_imports_its_libraries():
    root = Path(caspar.__file__).parent
    importers = [path for path in root.rglob("*.py") if re.search(r"(import|from) (cupy|cuda)\b", path.read_text())]
    assert {path.parent for path in importers} == {root / "backends/cuda"}


def test_a_procedure_is_built_while_staging_goes_on_and_only_once(empty_cache, monkeypatch):
    started, start, device = [], toolchain._start, Cpu()
    monkeypatch.setattr(toolchain, "_start", lambda *arguments: started.append(arguments) or start(*arguments))
    for early, in_all in ((1, 2), (0, 0)):  # the second time, both units are in the cache
        started.clear()
        with Program(device.lanes) as program, device.compiling(program) as finish:
            total = Var()
            Procedure(lambda total=total: total.set(7))()
            assert len(started) == early
            code = finish()
        assert len(started) == in_all and run(device, code, total) == 7


def test_a_failure_in_staging_leaves_no_compiler_running_and_no_files(empty_cache, monkeypatch, tmp_path):
    jobs, start, device = [], toolchain._start, Cpu()
    monkeypatch.setattr(toolchain, "_start", lambda *arguments: jobs.append(start(*arguments)) or jobs[-1])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt), Program(device.lanes) as program, device.compiling(program):
        Procedure(lambda: Var().set(7))()
        raise KeyboardInterrupt
    assert jobs[0].process.returncode is not None and not list(tmp_path.iterdir())
