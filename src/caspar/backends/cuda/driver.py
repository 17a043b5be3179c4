"""The CUDA driver and NVRTC: finding a GPU, and compiling for one. Importing this starts nothing."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from caspar.backends import jit
from caspar.backends.cache import CachedBinary, cached, name_for
from caspar.errors import CompileError, DeviceError, OutOfMemory

INSTALL = "Install Caspar's extra `cuda13`; or `cuda12` if `nvidia-smi` reports CUDA 12, or for a Pascal or Volta card"
GET_DRIVER = "With an NVIDIA GPU, install its driver for CUDA 12.4 or later; in a container, pass `--gpus all`"
LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
#: Conditional graph nodes came with CUDA 12.4.
OLDEST_DRIVER = 12040
#: Compute capabilities. Atomic sums in float64 came with Pascal, and CUDA 13 has dropped all before Turing.
OLDEST_CARD, OLDEST_CARD_OF_13 = 60, 75

_started_in: int | None = None


def ok(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which comes after its status."""
    if int(result[0]):
        if result[0].name.endswith("OUT_OF_MEMORY"):
            raise OutOfMemory(f"CUDA is out of memory ({result[0].name})")
        raise DeviceError(f"CUDA failed with {result[0].name}")
    return result[-1]


def release_with(owner: object, release: Callable[[Any], Any], handle: Any) -> None:
    process = os.getpid()  # a forked child must leave its parent's handles alone
    weakref.finalize(owner, lambda: os.getpid() == process and release(handle)).atexit = False


def check_process() -> None:
    if _started_in not in (None, os.getpid()):
        raise DeviceError(
            "CUDA was started before this process was forked, and cannot be used in it. "
            'Start workers with multiprocessing.get_context("spawn"), or use target="cpu"'
        )


def start() -> Any:
    """The driver's module, once a usable GPU is known to be there."""
    global _started_in
    check_process()
    if not all(importlib.util.find_spec(name) for name in ("cuda", "cupy")):
        raise DeviceError(f"The cuda target needs CuPy and cuda-bindings. {INSTALL}")
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"No NVIDIA driver was found ({str(error).splitlines()[0]})") from None
    if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise DeviceError('CUDA cannot start. If this process was forked after CUDA had started, use "spawn"')
    if int(status):
        raise DeviceError(f"No usable GPU was found ({status.name})")
    _started_in = os.getpid()
    if ok(driver.cuDriverGetVersion()) < OLDEST_DRIVER:
        raise DeviceError("The NVIDIA driver is too old: CUDA 12.4 or later is needed. Update it")
    return driver


def device_names() -> list[str]:
    driver = start()
    names = (ok(driver.cuDeviceGetName(256, ok(driver.cuDeviceGet(k)))) for k in range(ok(driver.cuDeviceGetCount())))
    return [name.partition(b"\0")[0].decode() for name in names]


def find_device(device: int | str) -> int:
    """A GPU's number, from its number or a part of its name."""
    names = device_names()
    for k, name in enumerate(names):
        if device == k or (isinstance(device, str) and device.lower() in name.lower()):
            return k
    raise DeviceError(f"There is no GPU {device!r}. Found: {', '.join(f'{k}: {n}' for k, n in enumerate(names))}")


def check_card(index: int) -> None:
    """Raise unless the installed NVRTC can build for this GPU, and the driver can load what it builds."""
    driver = start()
    kinds, device = driver.CUdevice_attribute, ok(driver.cuDeviceGet(index))
    major = ok(driver.cuDeviceGetAttribute(kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = ok(driver.cuDeviceGetAttribute(kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    card, newest = 10 * major + minor, ok(driver.cuDriverGetVersion()) // 1000
    if card < OLDEST_CARD:
        raise DeviceError(f"GPU {index} has compute capability {major}.{minor}, and 6.0 (Pascal) or later is needed")
    try:
        installed = nvrtc_version()
    except CompileError as error:
        raise DeviceError(str(error)) from None
    if installed[0] > newest or card not in architectures():
        extra = "cuda13" if newest >= 13 and card >= OLDEST_CARD_OF_13 else "cuda12"
        raise DeviceError(
            f"NVRTC {'.'.join(map(str, installed))} does not suit GPU {index}, of compute capability {major}.{minor} "
            f"under a driver for CUDA {newest}. Install Caspar's extra `{extra}` at its latest, in place of the other"
        )


def architectures() -> list[int]:
    """The compute capabilities that NVRTC builds for, such as 90."""
    from cuda.bindings import nvrtc

    return ok(nvrtc.nvrtcGetSupportedArchs())


def version() -> str:
    """The CUDA version that the driver supports. This needs no package."""
    try:
        ctypes.CDLL(LIBRARY).cuDriverGetVersion(ctypes.byref(number := ctypes.c_int()))
    except OSError:
        raise DeviceError(f"no NVIDIA driver was found. {GET_DRIVER}") from None
    return f"CUDA {number.value // 1000}.{number.value % 1000 // 10}"


def nvrtc_version() -> tuple[int, ...]:
    try:
        from cuda.bindings import nvrtc

        return tuple(nvrtc.nvrtcVersion()[1:])
    except (ImportError, RuntimeError, OSError) as error:
        raise CompileError(f"NVRTC was not found ({str(error).splitlines()[0]}). {INSTALL}") from None


def build(source: str, architecture: str, max_registers: int | None = None, quick: bool = False) -> CachedBinary:
    """Machine code for an architecture such as "sm_90". This needs no GPU. A `quick` build need not be optimised."""
    version = nvrtc_version()
    from cuda.bindings import nvrtc

    options = [f"--gpu-architecture={architecture}", "--std=c++17", "--disable-warnings"]
    options += [f"-DREGISTERS={max_registers}"] if max_registers else []
    options += ["--Ofast-compile=max"] if quick and version >= (13, 0) else []

    def compile_source() -> bytes:
        jit.check_allowed()
        program = ok(nvrtc.nvrtcCreateProgram(source.encode(), b"program.cu", 0, [], []))
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
            if int(status):
                log = bytes(ok(nvrtc.nvrtcGetProgramLogSize(program)))
                nvrtc.nvrtcGetProgramLog(program, log)
                raise CompileError(f"NVRTC failed with {status.name}:\n{log.decode(errors='replace')[:4000]}")
            binary = bytes(ok(nvrtc.nvrtcGetCUBINSize(program)))
            ok(nvrtc.nvrtcGetCUBIN(program, binary))
            return binary
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cached(name_for([str(version), *options, source], ".cubin"), compile_source)
