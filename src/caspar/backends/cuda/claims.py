"""Workers on one machine take its GPUs in turn. A worker's turn is the first lock file that no other holds."""

from __future__ import annotations

import itertools
import socket
import threading

from caspar import system
from caspar.backends.cuda import driver
from caspar.errors import DeviceError

_held = threading.local()


def claimed_gpu(device: int | str) -> int | str:
    """This thread's GPU: one of those from number `device` on, or of those with `device` in their names."""
    try:
        names = driver.device_names()
    except DeviceError:
        return device
    fitting = [
        k
        for k, name in enumerate(names)
        if (device.lower() in name.lower() if isinstance(device, str) else k >= device)
    ]
    return fitting[turn() % len(fitting)] if fitting else device


def turn() -> int:
    """The lock goes with the thread, however that ends."""
    if not hasattr(_held, "turn"):
        locks = ((k, system.try_lock(f"caspar-{socket.gethostname()}-{k}")) for k in itertools.count())
        _held.turn, _held.file = next((k, file) for k, file in locks if file)
    return _held.turn
