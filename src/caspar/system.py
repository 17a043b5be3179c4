"""All that Python does differently on Linux, macOS and Windows. `backends/cpu/platform.h` has the same for C."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

#: A copy of a library that has lain for so many seconds is either loaded or left over.
SETTLED = 60


def after_fork(reset: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=reset)


def yield_thread() -> None:
    if sys.platform == "win32":
        time.sleep(0)
    else:
        os.sched_yield()


def cores() -> int:
    """Those that this process may use."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX begins with its own size, and then the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def processor_model() -> str:
    if sys.platform == "win32":
        return os.environ.get("PROCESSOR_IDENTIFIER", "")
    if sys.platform == "darwin":
        name, size = ctypes.create_string_buffer(256), ctypes.byref(ctypes.c_size_t(256))
        ctypes.CDLL(None).sysctlbyname(b"machdep.cpu.brand_string", name, size, None, ctypes.c_size_t(0))
        return name.value.decode()
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as info:
        return next((line for line in info if line.startswith(("flags", "Features"))), "")
    return ""


def split_command(text: str) -> list[str]:
    import shlex

    return shlex.split(text.replace("\\", "\\\\") if sys.platform == "win32" else text)


def try_lock(name: str) -> IO[str] | None:
    """An open file that holds this user's lock of that name, unless another does."""
    import tempfile

    if sys.platform == "win32":
        import msvcrt

        file = Path(tempfile.gettempdir(), f"{name}.lock").open("a")  # noqa: SIM115
        with suppress(PermissionError):
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            return file
    else:
        import fcntl

        file = Path(tempfile.gettempdir(), f"{name}-{os.getuid()}.lock").open("a")  # noqa: SIM115
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
    file.close()
    return None


def load_library(content: bytes, apart: bool = False) -> ctypes.CDLL:
    """From a file of its own. It is unloaded with the object.

    One that is `apart` calls its own functions, even if the process has others so named. Only Linux must be told.
    """
    import tempfile

    if sys.platform == "win32":
        handle, name = tempfile.mkstemp(".dll", dir=_folder_of_copies())
        with open(handle, "wb") as copy:
            copy.write(content)
        library = ctypes.CDLL(name)
        weakref.finalize(library, _ctypes.FreeLibrary, library._handle).atexit = False
    else:
        with tempfile.NamedTemporaryFile(prefix="caspar-", suffix=".so") as copy:
            copy.write(content)
            copy.flush()
            deep = os.RTLD_DEEPBIND if sys.platform == "linux" and apart else 0
            library = ctypes.CDLL(copy.name, deep)
        weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


@functools.cache
def _folder_of_copies() -> Path:
    """Windows deletes no library while it is loaded, so each process clears up after those that have ended."""
    import tempfile

    (folder := Path(tempfile.gettempdir(), "caspar-libraries")).mkdir(exist_ok=True)
    for path in folder.glob("*.dll"):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - SETTLED:
                path.unlink()
    return folder
