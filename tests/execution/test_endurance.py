"""Long runs and mishaps. After each, the process can solve again."""

import errno
import gc
import os
import sys
import time
from pathlib import Path

import pytest
from test_processes import centre, python

import caspar as cp
from benchmarks import endurance
from caspar.backends import cache
from caspar.backends.cpu import toolchain
from caspar.formats.bal import synthetic
from caspar.ir.scalar import node

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def in_a_process(call):
    """The growth of the host's memory, where no other test has touched it."""
    root = str(Path(endurance.__file__).parents[1])
    script = f"import sys; sys.path[:0] = [{root!r}]; from benchmarks.endurance import *; print({call}[0])"
    return float(python(script).stdout)


def test_repeated_solves_leave_memory_flat():
    assert in_a_process("repeated_solves('cpu', 5000)") < 3


def test_models_leave_nothing_behind():
    """Blocks are counted, since the size of the process depends on how many threads were building at once."""

    def blocks_after_models():
        endurance.different_models("numpy", 8)
        node._sweep()
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after_models()
    assert blocks_after_models() - before < 5000  # one model that is kept has more


@pytest.mark.parametrize("target", TARGETS)
def test_a_solver_gives_back_its_memory_and_its_code(target):
    def held():
        toolchain.load.cache_clear()
        endurance.megabytes(target)
        return cp.runtime.get_memory_usage()["total"], Path("/proc/self/maps").read_text().count("/caspar-")

    synthetic.scene().problem.solve(target=target)  # set-up's own C stays loaded
    before = held()
    solver = synthetic.scene().problem.compile(target=target)
    result = solver.solve()
    assert held() > before
    del solver
    assert result.success and held() == before


@pytest.mark.cuda
def test_threads_on_a_gpu():
    assert len(endurance.repeated_solves("cuda", 400)) == 2  # it checks each answer


@pytest.mark.parametrize("target", TARGETS)
def test_running_out_of_memory(target):
    """A thousand pairs of vectors take 480 GB."""
    x = cp.Symbol("x", 30_000_000)
    with pytest.raises(cp.DeviceError, match=r"needs [\d,]+ bytes, and the (host|GPU \d) has"):
        cp.Problem(cp.Sum(cp.cosh(x - 1))).solve(target=target, method="lbfgs", options={"history": 1000})
    assert centre(2, target=target) == 2


def test_a_process_that_may_have_little_memory():
    """The machine has enough, so only the allocation itself can tell."""
    script = """
import resource, caspar as cp
x = cp.Symbol("x", 2_000_000)
solver = cp.Problem(cp.Sum(cp.cosh(x - 1))).compile(target="cpu", method="lbfgs", options={"history": 100})
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**29,) * 2)
for call in (solver.solve, lambda: cp.evaluate(x[:, None] * x[:100], {x: 1})):
    try:
        call()
    except cp.DeviceError as error:
        print(error)
"""
    assert python(script).stdout.count("out of memory") == 2


def test_a_full_disk(empty_cache, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    x, earlier = cp.Symbol("x"), tmp_path / "solver.caspar"
    solver = cp.Problem((x - 1) ** 2).compile(target="numpy")
    earlier.write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(cp.CasparError, match=r"disk space.*solver\.caspar"):
        solver.save(earlier)
    assert earlier.read_text() == "earlier"
    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(cp.CasparError, match="disk space"):
        cp.Problem((x - 1) ** 2).compile(target="cpu")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_cache(code, empty_cache, monkeypatch, caplog):
    def write(path, content, write=Path.write_bytes):
        if empty_cache not in path.parents:
            return write(path, content)
        write(path, content[:100])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", write)
    assert centre(5) == 5 and os.strerror(code) in caplog.text and not list(cache.folder().iterdir())


def test_ctrl_c_at_any_moment(ctrl_c_after, empty_cache, monkeypatch):
    """From tracing to compiling, set-up and the iterations."""

    def press_again(lost, report=sys.unraisablehook):
        """As a user does when Python drops an interrupt that landed in a finalizer."""
        if lost.exc_type is KeyboardInterrupt:
            ctrl_c_after(0.01)
        else:
            report(lost)

    monkeypatch.setattr(sys, "unraisablehook", press_again)
    model = synthetic.scene()
    for delay in (0.01, 0.05, 0.1, 0.5, 0.2, 0.25, 0.3):
        with pytest.raises(KeyboardInterrupt):
            deadline = time.monotonic() + 30
            ctrl_c_after(delay)
            while time.monotonic() < deadline:
                model.problem.solve(target="cpu")
    assert synthetic.noise_left(model, model.problem.solve(target="cpu").cost) == pytest.approx(0.5, abs=0.02)
