"""From a target's name to its back end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from caspar.backends.cpu import Cpu, toolchain
from caspar.backends.cuda import Cuda, driver
from caspar.backends.device import Device
from caspar.backends.numpy import Interpreter
from caspar.errors import DeviceError, unknown_name, warn

TARGETS = ("auto", "cpu", "cuda", "numpy")


def backend_for(target: str, device: int | str, options: Mapping[str, Any], large: bool) -> Device:
    """`auto` takes a GPU for `large` work, else C, else the interpreter. Any other target runs as named, or raises."""
    if target not in TARGETS:
        raise unknown_name("target", target, TARGETS)
    if target == "auto":
        target = "cuda" if large and has_gpu(device) else "cpu" if toolchain.find_compiler() else "numpy"
        if target == "numpy":
            warn(f"No C compiler was found, so the slow NumPy interpreter is used. {toolchain.ADVICE}")
    limit = options.get("memory_limit")
    backend: Device
    if target == "cuda":
        backend = Cuda(device, options.get("stream"), options.get("block_size"), options.get("max_registers"), limit)
    else:
        backend = Cpu(options.get("threads"), limit) if target == "cpu" else Interpreter(limit)
    if options.get("factorize_on") == "cpu" and target != "cpu":
        backend.host = Cpu(options.get("threads"))
    return backend


def has_gpu(device: int | str = 0) -> bool:
    """Whether there is one that can be used. One that cannot is worth a warning."""
    try:
        driver.start()
    except DeviceError:
        return False
    index = driver.find_device(device)
    try:
        driver.check_card(index)
    except DeviceError as error:
        warn(f"The GPU is left unused. {error}")
        return False
    return True
