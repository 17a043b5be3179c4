"""An executable as bytes. The model's own objects are left out: those of the model at hand take their places."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from caspar.backends.device import Device
from caspar.execution.executable import Executable

_NOT_STORED = "backend", "method", "program"


def dumps(executable: Executable, objects: Sequence[Any]) -> bytes:
    """It must not have been run yet."""
    numbers = {id(x): k for k, x in enumerate(objects)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: Any) -> int | None:
            return numbers.get(id(x))

    state = {
        field.name: getattr(executable, field.name) for field in fields(executable) if field.name not in _NOT_STORED
    }
    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(state)
    return file.getvalue()


def loads(content: bytes, objects: Sequence[Any], backend: Device) -> Executable:
    """It raises `LookupError` if a binary has gone from the cache."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return objects[number]

    executable = Executable(**Unpickler(io.BytesIO(content)).load(), backend=backend, method=None, program=None)
    executable.module = backend.load(executable.code)
    return executable
