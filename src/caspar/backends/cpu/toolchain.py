"""Finding a C compiler, running it, and loading what it builds."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import tempfile
import weakref
from pathlib import Path

from caspar.backends.cache import CachedBinary, cached
from caspar.errors import CompileError, raise_if_shortage

ADVICE = "Install gcc or clang, or `pip install ziglang`"


def find_compiler() -> list[str] | None:
    """$CC, else the system's compiler, else the one in the `ziglang` wheel."""
    if os.environ.get("CC"):
        return shlex.split(os.environ["CC"])
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return [path]
    zig = importlib.util.find_spec("ziglang")
    return [str(Path(zig.origin).with_name("zig")), "cc"] if zig and zig.origin else None


def compiler() -> list[str]:
    command = find_compiler()
    if command is None:
        raise CompileError(f"The cpu target needs a C compiler. {ADVICE}")
    return command


@functools.cache
def processor() -> str:
    """This processor's instruction sets: code is built for them, and a cache may be shared among machines."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as info:
            return next((line for line in info if line.startswith(("flags", "Features"))), platform.machine())
    except OSError:
        return platform.machine()


def simd_lanes() -> int:
    return 8 if "avx512dq" in processor() else 4


def flags(source: str) -> list[str]:
    lines = source.count("\n")  # optimising takes more than linear time in a function's length
    level = "-O2" if lines < 20_000 else "-O1" if lines < 60_000 else "-O0"
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    # No fast-math: only errno and floating-point traps are given up.
    arithmetic = ["-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
    return [level, native, *arithmetic, "-fPIC", "-shared", "-pipe", "-w"]


def run(command: list[str], library: str, folder: Path) -> None:
    import signal
    import subprocess

    try:
        done = subprocess.run(
            [*command, "-o", library, "-lm", "-pthread"], cwd=folder, capture_output=True, errors="replace"
        )
    except OSError as error:
        raise_if_shortage(error)
        raise CompileError(f"Could not build with {command[0]}: {error}. {ADVICE}") from None
    if done.returncode or not Path(folder, library).exists():
        killed = ", probably as it ran out of memory" * (done.returncode == -signal.SIGKILL or "Killed" in done.stderr)
        raise CompileError(f"{command[0]} failed with status {done.returncode}{killed}:\n{done.stderr[:4000]}")


def _build(command: list[str], source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="caspar-") as folder:
        Path(folder, "program.c").write_text(source, encoding="utf-8")
        run([*command, "program.c"], "program.so", Path(folder))
        return Path(folder, "program.so").read_bytes()


def identity(compiler: list[str]) -> list[str]:
    """What a binary depends on, beside the command and the source."""
    path = shutil.which(compiler[0])
    return [str(os.stat(path).st_mtime_ns) if path else "", processor()]


def build(compiler: list[str], source: str) -> CachedBinary:
    command = [*compiler, *flags(source)]
    return cached([*command, *identity(compiler), source], ".so", lambda: _build(command, source))


def load(binary: CachedBinary) -> ctypes.CDLL:
    """From a private copy: a mapped library that someone truncates in the cache would crash this process."""
    with tempfile.NamedTemporaryFile(prefix="caspar-", suffix=".so") as copy:
        copy.write(binary.content())
        copy.flush()
        try:
            library = ctypes.CDLL(copy.name)
        except OSError as error:
            raise CompileError(f"Could not load what the C compiler built: {error}") from None
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library
