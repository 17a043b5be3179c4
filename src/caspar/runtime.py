"""What this process has and holds."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from caspar.analysis.observers import process
from caspar.api.solver import Solver
from caspar.backends import cache
from caspar.backends.choose import gpu_type, has_gpu
from caspar.backends.memory import Memory
from caspar.errors import ModelError


class DeviceInfo(NamedTuple):
    """A GPU."""

    number: int
    name: str
    memory_bytes: int


def devices() -> list[DeviceInfo]:
    """The GPUs that can be used; none is no error. `caspar info` says what is missing."""
    cards = gpu_type().cards() if has_gpu() else []
    return [DeviceInfo(k, *card) for k, card in enumerate(cards)]


def get_memory_usage() -> dict[str, int]:
    """The bytes that living solvers and functions hold: on the "host", on each "GPU n", and in "total"."""
    usage = Counter({"host": 0})
    for memory in list(Memory.live):
        usage[memory.place] += memory.used()
    return {**usage, "total": usage.total()}


def get_sparsity_info(solver: Solver | None = None) -> dict[str, Any]:
    """The Jacobian's `rows`, `columns`, `nonzeros` and `density`, of a solver or of the last one compiled."""
    if (solver := solver or process.latest()) is None:
        raise ModelError("There is no solver to describe: compile a problem first, and keep it")
    return solver.explain().sparsity


def set_debug_mode(on: bool) -> None:
    """Have every single solve check each step against NumPy, and warn of what is not finite. It is slow."""
    process.debug = bool(on)


def clear_cache() -> int:
    """Remove the compiled code from disk, and return how many entries there were. Other files in its folder stay."""
    entries = cache.entries()
    for path in entries:
        path.unlink(missing_ok=True)
    return len(entries)
