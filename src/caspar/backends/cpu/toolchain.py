"""Finding a C compiler, running it, and loading what it builds."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__ as FEATURES

from caspar import system
from caspar.backends import jit
from caspar.backends.cache import CachedBinary, cached, holds, name_for
from caspar.errors import CompileError, raise_if_shortage

ADVICE = "Install gcc or clang, or `pip install ziglang`"
#: So many libraries stay loaded after their solvers have gone. A method has up to 40, and each takes 0.3 ms to load.
LOADED = 128
#: The status of a process that SIGKILL has ended.
KILLED = -9


def find_compiler() -> list[str] | None:
    """$CC, else the system's compiler or the one in the `ziglang` wheel.

    Off Linux the wheel comes first: a Mac has a `cc` even with no compiler, and MinGW's gcc misaligns AVX registers.
    """
    if os.environ.get("CC"):
        return system.split_command(os.environ["CC"])
    return (_installed() or _zig()) if sys.platform == "linux" else (_zig() or _installed())


def _installed() -> list[str] | None:
    """A conda environment has its own, which is not on the PATH unless the environment is active."""
    folders = os.pathsep.join([*os.get_exec_path(), os.path.join(sys.prefix, "bin")])
    return next(([path] for name in ("cc", "gcc", "clang") if (path := shutil.which(name, path=folders))), None)


def _zig() -> list[str] | None:
    """Left to itself, it adds debugging tables, and traps to what it does not optimise."""
    zig = importlib.util.find_spec("ziglang")
    path = zig and zig.origin and shutil.which("zig", path=os.path.dirname(zig.origin))
    return [path, "cc", "-g0", "-fno-sanitize=undefined"] if path else None


def usable_compiler() -> list[str] | None:
    """Where none may run, none need be there."""
    return find_compiler() or (["none"] if jit.is_disabled() else None)


def compiler() -> list[str]:
    command = usable_compiler()
    if command is None:
        raise CompileError(f"The cpu target needs a C compiler. {ADVICE}")
    return command


@functools.cache
def processor() -> str:
    """This processor's instruction sets: code is built for them, and a cache may be shared among machines."""
    return " ".join([sys.platform, system.processor_model(), *(name for name in FEATURES if FEATURES[name])])


def simd_lanes() -> int:
    return 8 if FEATURES["AVX512DQ"] else 4


def flags(source: str) -> list[str]:
    lengths = [function.count("\n") for function in source.split("\n}\n")]
    lines = max(*lengths, sum(lengths) // 3)  # optimising takes more than linear time in a function's length
    level = "-O2" if lines < 20_000 else "-O1" if lines < 60_000 else "-O0"
    # Every Apple chip has what its compiler assumes, and some versions of that know no `native`.
    native = ["-march=native"] if FEATURES["SSE2"] else [] if sys.platform == "darwin" else ["-mcpu=native"]
    # No fast-math: only errno and floating-point traps are given up.
    arithmetic = ["-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
    return [level, *native, *arithmetic, "-fPIC", "-shared", "-pipe", "-w"]


class Job:
    """A run of the compiler in the background. If it has not ended when `stack` is closed, it is stopped."""

    def __init__(self, command: list[str], library: Path, stack: ExitStack) -> None:
        from subprocess import PIPE, Popen

        jit.check_allowed()
        self._name, self._library, command = command[0], library, [*command, "-o", library.name, "-lm", "-pthread"]
        try:
            self.process = Popen(command, cwd=library.parent, stdout=PIPE, stderr=PIPE, errors="replace")
        except OSError as error:
            raise_if_shortage(error)
            raise CompileError(f"Could not build with {self._name}: {error}. {ADVICE}") from None
        stack.enter_context(self.process)
        stack.callback(self.process.terminate)

    def result(self) -> bytes:
        (_, errors), status = self.process.communicate(), self.process.returncode
        if status or not self._library.exists():
            killed = ", probably as it ran out of memory" * (status == KILLED or "Killed" in errors)
            raise CompileError(f"{self._name} failed with status {status}{killed}:\n{errors[:4000]}")
        return self._library.read_bytes()


def run(command: list[str], library: str, folder: Path) -> None:
    with ExitStack() as stack:
        Job(command, folder / library, stack).result()


def _start(compiler: list[str], source: str, stack: ExitStack) -> Job:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="caspar-", ignore_cleanup_errors=True)))
    (folder / "program.c").write_text(source, encoding="utf-8")
    return Job([*compiler, *flags(source), "program.c"], folder / "program.so", stack)


def identity(compiler: list[str]) -> list[str]:
    """What tells a compiler from others, and from its own updates."""
    path = shutil.which(compiler[0])
    return [*compiler, str(os.stat(path).st_mtime_ns) if path else ""]


def _name(compiler: list[str], source: str) -> str:
    return name_for([*flags(source), processor(), source], ".so", identity(compiler))


def build(compiler: list[str], source: str, job: Job | None = None) -> CachedBinary:
    """`job` may have been started on it already."""
    with ExitStack() as stack:
        return cached(_name(compiler, source), lambda: (job or _start(compiler, source, stack)).result())


class HeadStart(ExitStack):
    """Builds that begin before they are asked for. They use no thread, which would wait for the GIL at every step."""

    def __init__(self, compiler: list[str]) -> None:
        super().__init__()
        self._compiler, self._jobs = compiler, dict[str, Job]()

    def offer(self, source: str) -> None:
        """Start on a source if it is not in the cache, unless the cores have more than enough to do."""
        running = sum(job.process.poll() is None for job in self._jobs.values())
        if source in self._jobs or running > (os.cpu_count() or 1) or jit.is_disabled():
            return
        if not holds(_name(self._compiler, source)):
            self._jobs[source] = _start(self._compiler, source, self)

    def build(self, source: str) -> CachedBinary:
        return build(self._compiler, source, self._jobs.get(source))


@functools.lru_cache(LOADED)
def load(binary: CachedBinary) -> ctypes.CDLL:
    """From a private copy: a mapped library that someone truncates in the cache would crash this process."""
    try:
        return system.load_library(binary.content())
    except OSError as error:
        raise_if_shortage(error)
        raise CompileError(f"Could not load what the C compiler built: {error}") from None
