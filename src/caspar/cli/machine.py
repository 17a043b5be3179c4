"""`caspar info` and `caspar cache`: what Caspar finds and keeps on this machine."""

from __future__ import annotations

import platform
import shlex
import shutil
from collections.abc import Callable
from functools import partial

import numpy as np

from caspar import __version__, runtime
from caspar.backends import cache
from caspar.backends.cpu import toolchain
from caspar.backends.cuda import driver
from caspar.errors import CasparError


def info() -> None:
    """Show the versions, the targets that can run here, and the cache."""
    print(f"caspar  {__version__}")
    print(f"python  {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"numpy   {np.__version__}")
    print(f"cpu     {_cpu()}")
    print(f"cuda    {_cuda()}")
    print(f"driver  {_found(driver.version)}")
    print(f"nvrtc   {_found(lambda: '.'.join(map(str, driver.nvrtc_version())))}")
    print(f"cache   {_cache()}")


def cache_info() -> None:
    """Show where compiled code is kept, and how much. CASPAR_CACHE_DIR moves it."""
    print(_cache())


def cache_clear() -> None:
    """Remove the compiled code. Other files in its folder stay."""
    print(f"{cache.folder()}: removed {runtime.clear_cache()} entries")


def _cpu() -> str:
    command = toolchain.find_compiler()
    if not command:
        return f"unavailable: no C compiler was found. {toolchain.ADVICE}"
    if not shutil.which(command[0]):
        return f"unavailable: {command[0]} cannot be run. {toolchain.ADVICE}"
    return f"{shlex.join(command)}, {toolchain.simd_lanes()} SIMD lanes"


def _cuda() -> str:
    def card(index: int, name: str) -> str:
        driver.check_card(index)
        return name

    return _found(lambda: ", ".join(f"{k}: {_found(partial(card, k, x))}" for k, x in enumerate(driver.device_names())))


def _found(look: Callable[[], str]) -> str:
    try:
        return look()
    except CasparError as error:
        return f"unavailable: {error}"


def _cache() -> str:
    sizes = [path.stat().st_size for path in cache.entries()]
    return f"{cache.folder()}: {len(sizes)} entries, {sum(sizes):,} bytes"
