"""Exports are plain C99. `scripts/test-systems` also runs them on these systems."""

import importlib.util
import re
import shutil

import pytest
from exported import STRICT, check, decay, link, native_answer, pendulum, run, zig

import caspar as cp


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    pendulum(3).compile("numpy", method="sqp").export(folder := tmp_path_factory.mktemp("controller"))
    return folder


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs ziglang")
@pytest.mark.parametrize(
    "system",
    ["aarch64-linux-gnu", "x86_64-windows-gnu", "aarch64-macos", "wasm32-wasi", "thumb-freestanding-eabihf"],
)
def test_a_controller_compiles(controller, system):
    command = *zig(system), *["-mcpu=cortex_m7"] * system.startswith("thumb"), *STRICT, "-O0", "-Iinclude", "-Isrc"
    for source in controller.glob("src/*.c"):
        run(*command, "-c", source, "-o", "object", cwd=controller)


@pytest.mark.skipif(not (shutil.which("cc") and shutil.which("nm")), reason="needs cc and nm")
@pytest.mark.parametrize("lanes", [1, 4])
def test_it_needs_no_vectors_no_heap_and_no_system(tmp_path, lanes):
    (solver := decay().compile("numpy")).export(tmp_path, lanes=lanes)
    program = link(tmp_path, "program", "cc", *STRICT, "-DCASPAR_BARE", "-DCASPAR_NO_VECTORS")
    check(run(program), native_answer(solver), has_clock=False)
    assert not re.findall(r"alloc|pthread|clock|sched", run("nm", "-u", program))


@pytest.mark.parametrize("settings", [{"lanes": 2}, {"lanes": True}, {"lanes": 4, "target": "cuda"}])
def test_lanes_are_checked(tmp_path, settings):
    with pytest.raises(cp.ModelError, match="`lanes` must be"):
        decay().compile("numpy").export(tmp_path, **settings)
