"""`caspar info` and `caspar cache`: what Caspar finds and keeps on this machine."""

from __future__ import annotations

import platform

from caspar import __version__, runtime
from caspar.backends import cache
from caspar.backends.choose import BACK_ENDS, device_type


def info() -> None:
    """Show the versions, the targets that can run here, and the cache."""
    print(f"caspar  {__version__}")
    print(f"python  {platform.python_version()} on {platform.system()} {platform.machine()}")
    for target in BACK_ENDS:
        for name, found in device_type(target).describe().items():
            print(f"{name:7} {found}")
    print(f"cache   {_cache()}")


def cache_info() -> None:
    """Show where compiled code is kept, and how much. CASPAR_CACHE_DIR moves it."""
    print(_cache())


def cache_clear() -> None:
    """Remove the compiled code. Other files in its folder stay."""
    print(f"{cache.folder()}: removed {runtime.clear_cache()} entries")


def _cache() -> str:
    sizes = [path.stat().st_size for path in cache.entries()]
    return f"{cache.folder()}: {len(sizes)} entries, {sum(sizes):,} bytes"
