"""Checking the arguments that steer a compile or a solve."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.errors import ModelError, unknown_name
from caspar.execution.outcome import Algorithm
from caspar.ir.scalar.node import F32, F64, Type
from caspar.solvers.choose import LINEAR_SOLVERS

#: Options that are whole numbers, with the least and the greatest value of each.
COUNTS = {
    "threads": (1, 4096),
    "block_size": (32, 1024),
    "max_registers": (16, 255),
    "memory_limit": (1, math.inf),
    "history": (1, 1000),
}
OPTIONS = (*COUNTS, "stream", "linear_solver", "factorize_on", "use_tensor_cores")


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise ModelError(f"`options` must be a dictionary; got {options!r}")
    given = {}
    for name, value in (options or {}).items():
        if name not in OPTIONS:
            raise unknown_name("option", name, OPTIONS)
        if value is not None:
            given[name] = whole_number(value, name, *COUNTS[name]) if name in COUNTS else value
    if given.get("block_size", 32) % 32:
        raise ModelError(f"block_size must be a multiple of 32; got {given['block_size']}")
    if given.get("linear_solver", "auto") not in LINEAR_SOLVERS:
        raise unknown_name("linear_solver", given["linear_solver"], LINEAR_SOLVERS)
    if given.get("factorize_on", "cpu") not in ("cpu", "target"):
        raise unknown_name("factorize_on", given["factorize_on"], ("cpu", "target"))
    if not isinstance(given.get("use_tensor_cores", False), bool | np.bool_):
        raise ModelError(f"use_tensor_cores must be True or False; got {given['use_tensor_cores']!r}")
    return given


def refuse_unused(options: Mapping[str, Any], algorithm: Algorithm, on_gpu: bool) -> None:
    """Raise for an option that would not act. Those that tune a GPU are harmless off one."""
    for name, owner in {"linear_solver": "lm", "history": "lbfgs"}.items():
        if options.get(name, "auto") not in ("auto", algorithm.linear_solver) and algorithm.method != owner:
            raise ModelError(
                f'{name}={options[name]!r} is an option of method="{owner}", and this is "{algorithm.method}". '
                "Name that method, or leave the option out"
            )
    if on_gpu and options.get("factorize_on") == "cpu" and algorithm.linear_solver != "ldlt":
        raise ModelError(
            f'factorize_on="cpu" is for the sparse "ldlt", and this solver uses "{algorithm.linear_solver}"'
        )
    if on_gpu and options.get("use_tensor_cores"):
        raise ModelError("No method uses tensor cores. Leave use_tensor_cores out, or set it to False")


def whole_number(value: Any, name: str, least: float, most: float = math.inf) -> int:
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most or not float(value).is_integer():
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ModelError(f"{name} must be a whole number, {limits}; got {value!r}")
    return int(float(value))


def threshold(value: Any, name: str, default: float) -> float:
    if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise ModelError(f"{name} must be a number that is not negative; got {value!r}")
    return default if value is None else float(value)


def precision(dtype: Any) -> Type:
    """From "float32" or "float64", or NumPy's types of those names."""
    types = {"float32": F32, "float64": F64}
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if dtype is float:
        return F64
    if name not in types:
        raise unknown_name("dtype", name, types)
    return types[name]
