"""From a target's name to its device. A back end is imported only when it is asked for."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from caspar.errors import unknown_name, warn

if TYPE_CHECKING:
    from caspar.backends.device import Device

#: Each target is a folder here, with this subclass of `Device` in it.
BACK_ENDS = {"numpy": "Interpreter", "cpu": "Cpu", "cuda": "Cuda", "webgpu": "WebGpu"}
TARGETS = ("auto", *sorted(BACK_ENDS))


def device_type(target: str) -> type[Device]:
    return getattr(importlib.import_module(f"caspar.backends.{target}"), BACK_ENDS[target])


def gpu_type() -> type[Device]:
    """The device for large work, and for arrays that lie on a GPU."""
    return device_type("cuda")


def backend_for(target: str, card: int | str, options: Mapping[str, Any], large: bool) -> Device:
    """`auto` takes a GPU for `large` work, else C, else the interpreter. Any other target runs as named, or raises."""
    if target not in TARGETS:
        raise unknown_name("target", target, TARGETS)
    if target == "auto":
        target = gpu_type().name if large and has_gpu(card) else "cpu" if device_type("cpu").available() else "numpy"
        if target == "numpy":
            from caspar.backends.cpu.toolchain import ADVICE

            warn(f"No C compiler was found, so the slow NumPy interpreter is used. {ADVICE}")
    device = device_type(target).from_options(card, options)
    if options.get("factorize_on") == "cpu" and target != "cpu":
        device.host = device_type("cpu").from_options(0, {"threads": options.get("threads")})
    return device


def has_gpu(card: int | str = 0) -> bool:
    """Whether there is one that can be used."""
    return gpu_type().available(card)


def card_for_worker(target: str, card: int | str) -> int | str:
    return (gpu_type() if target == "auto" else device_type(target)).claim(card)
