"""Workers on one machine take its GPUs in turn. A worker's turn is the first lock file that no other holds."""

from __future__ import annotations

import itertools
import os
import socket
import tempfile
import threading
from pathlib import Path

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
    import fcntl

    if not hasattr(_held, "turn"):
        for number in itertools.count():
            name = f"caspar-{socket.gethostname()}-{os.getuid()}-{number}.lock"
            _held.file = Path(tempfile.gettempdir(), name).open("a")  # noqa: SIM115
            try:
                fcntl.flock(_held.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                _held.file.close()
        _held.turn = number
    return _held.turn
