"""Exports give the native answer on other systems. This takes long, so only `scripts/test-systems` runs it."""

import os
import re

import pytest
from exported import STRICT, SYSTEMS, check, decay, link, native_answer, pendulum, run, zig

import caspar as cp
from caspar.formats.bal import reprojection
from caspar.formats.bal.synthetic import scene

OPTIMISED = *STRICT, "-O2", "-fno-math-errno"
CORTEX_M7 = "arm-none-eabi-gcc", "-mcpu=cortex-m7", "-mfpu=fpv5-d16", "-mfloat-abi=hard", "-Os", "-fno-math-errno"


def bundle():
    """It is large enough for threads to share its kernels."""
    s = scene()
    errors = cp.vmap(reprojection)(s.cameras[s.camera_index], s.points[s.point_index], s.pixels)
    return cp.Problem(cp.least_squares(errors)).compile("cpu")


SOLVERS = {
    "mpc": lambda: pendulum(20).compile("cpu", method="sqp"),
    "fit": lambda: decay().compile("cpu"),
    "bundle": bundle,
}


@pytest.fixture(scope="module", params=SOLVERS)
def solver(request):
    return SOLVERS[request.param]()


@pytest.fixture(scope="module")
def folder(solver, tmp_path_factory):
    solver.export(folder := tmp_path_factory.mktemp("export"))
    return folder


def compare(said, solver, has_clock=True):
    print(f"within {check(said, native_answer(solver), has_clock):.0e} of the native answer", end=" ")


def test_plain_c(folder, solver):
    compare(run(link(folder, "plain", "tcc")), solver)


def test_aarch64(folder, solver):
    program = link(folder, "aarch64", "aarch64-linux-gnu-gcc", *OPTIMISED, "-DTHREADS=3", "-static", "-pthread")
    compare(run("qemu-aarch64", program), solver)


@pytest.mark.parametrize("threads", [[], ["-DTHREADS=3"]], ids=["static", "threads"])
def test_windows(folder, solver, threads, tmp_path_factory):
    program = link(folder, "windows.exe", *zig("x86_64-windows-gnu"), *OPTIMISED, *threads)
    environment = os.environ | {"WINEPREFIX": str(tmp_path_factory.getbasetemp() / "wine"), "WINEDEBUG": "-all"}
    said = run("wine", program, env=environment)
    compare("\n".join(re.findall(r"(?m)^[0-9a-f]{16}$", said)), solver)  # Wine has things to say too


def test_webassembly(folder, solver):
    import wasmtime

    program = link(folder, "program.wasm", *zig("wasm32-wasi"), *OPTIMISED)
    store, system = wasmtime.Store(), wasmtime.WasiConfig()
    system.stdout_file = str(folder / "said")
    store.set_wasi(system)
    (linker := wasmtime.Linker(store.engine)).define_wasi()
    linker.instantiate(store, wasmtime.Module.from_file(store.engine, program)).exports(store)["_start"](store)
    compare((folder / "said").read_text(), solver)


@pytest.mark.parametrize("lanes", [4, 1])
def test_cortex_m7(solver, lanes, tmp_path):
    solver.export(tmp_path, lanes=lanes)
    run(*CORTEX_M7, "-c", SYSTEMS / "cortex_m7.c", "-o", start := tmp_path / "start.o")
    program = link(tmp_path, "m7.elf", *CORTEX_M7, *STRICT, start, "-nostartfiles", "-T", SYSTEMS / "cortex_m7.ld")
    assert not re.findall(r"\w*(?:alloc|sbrk|pthread|clock_get|gettimeofday)\w*", run("arm-none-eabi-nm", program))
    board = "-machine", "mps2-an500", "-display", "none", "-semihosting"
    said, stack = run("qemu-system-arm", *board, "-kernel", program, timeout=600).split("stack")
    compare(said, solver, has_clock=False)
    code, data, zeros = map(int, run("arm-none-eabi-size", program).splitlines()[1].split()[:3])
    print(f"with flash {code + data:,}, RAM {data + zeros:,} and stack {int(stack):,} bytes", end=" ")


def test_macos_links(folder):
    program = link(folder, "macos", *zig("aarch64-macos"), *STRICT, "-DTHREADS=3")
    assert program.read_bytes()[:8] == bytes.fromhex("cffaedfe0c000001")  # Mach-O for arm64
