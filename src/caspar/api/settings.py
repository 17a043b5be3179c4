"""The settings of a compile or a solve, and their checks."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.backends.choose import TARGETS
from caspar.errors import ModelError, unknown_name
from caspar.execution.outcome import Algorithm
from caspar.ir.scalar.node import F32, F64, Type
from caspar.solvers.choose import HESSIANS, INVERSE, LINEAR_SOLVERS, check_method

#: Options that are whole numbers, with the least and the greatest value of each.
COUNTS = {
    "threads": (1, 4096),
    "block_size": (32, 1024),
    "max_registers": (16, 255),
    "memory_limit": (1, math.inf),
    "history": (1, 1000),
}
FLAGS = ("use_tensor_cores", "explicit_schur")
OPTIONS = (*COUNTS, *FLAGS, "stream", "linear_solver", "factorize_on", "hessian", "sparsity_threshold")
#: What an argument of `compile` is if nothing sets it.
BUILT_IN = {"target": "auto", "device": 0, "dtype": "float64", "method": "auto"}


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise ModelError(f"`options` must be a dictionary; got {options!r}")
    given = {}
    for name, value in (options or {}).items():
        if name not in OPTIONS and name != INVERSE:
            raise unknown_name("option", name, OPTIONS)
        if value is not None:
            given[name] = whole_number(value, name, *COUNTS[name]) if name in COUNTS else value
    if given.get("block_size", 32) % 32:
        raise ModelError(f"block_size must be a multiple of 32; got {given['block_size']}")
    if given.get("linear_solver", "auto") not in LINEAR_SOLVERS:
        raise unknown_name("linear_solver", given["linear_solver"], LINEAR_SOLVERS)
    if given.get("factorize_on", "cpu") not in ("cpu", "target"):
        raise unknown_name("factorize_on", given["factorize_on"], ("cpu", "target"))
    if given.get("hessian", "exact") not in HESSIANS:
        raise unknown_name("hessian", given["hessian"], HESSIANS)
    if "sparsity_threshold" in given:
        if not isinstance(density := given["sparsity_threshold"], numbers.Real) or not 0 <= float(density) <= 1:
            raise ModelError(f"sparsity_threshold must be a density, from 0 to 1; got {density!r}")
        given["sparsity_threshold"] = float(density)
    for name in FLAGS:
        if not isinstance(given.get(name, False), bool | np.bool_):
            raise ModelError(f"{name} must be True or False; got {given[name]!r}")
    return given


def refuse_unused(options: Mapping[str, Any], algorithm: Algorithm, on_gpu: bool) -> None:
    """Raise for an option that would not act. Those that tune a GPU are harmless off one."""
    for name, owner in {"linear_solver": "lm", "history": "lbfgs", "hessian": "sqp"}.items():
        if options.get(name, "auto") not in ("auto", algorithm.linear_solver) and algorithm.method != owner:
            raise ModelError(
                f'{name}={options[name]!r} is an option of method="{owner}", and this is "{algorithm.method}". '
                "Name that method, or leave the option out"
            )
    if options.get("linear_solver") == "riccati":
        refuse_riccati(algorithm.method)
    if options.get("explicit_schur") and algorithm.linear_solver != "schur":
        raise ModelError(f'explicit_schur is for linear_solver="schur", and this is "{algorithm.linear_solver}"')
    if "sparsity_threshold" in options:
        chooses = algorithm.method == "lm" and options.get("linear_solver", "auto") == "auto"
        if not chooses and not (algorithm.method in ("interior-point", "sqp") and algorithm.linear_solver == "ldlt"):
            raise ModelError(
                'sparsity_threshold is for "lm" with linear_solver="auto", and for "interior-point" or "sqp" with '
                f'"ldlt". This is "{algorithm.method}" with "{algorithm.linear_solver}"'
            )
    if on_gpu and options.get("factorize_on") == "cpu" and algorithm.linear_solver != "ldlt":
        raise ModelError(
            f'factorize_on="cpu" is for the sparse "ldlt", and this solver uses "{algorithm.linear_solver}"'
        )


def refuse_riccati(method: str) -> None:
    if method not in ("interior-point", "sqp"):
        raise ModelError(f'linear_solver="riccati" is for method="interior-point" or "sqp", and this is "{method}"')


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


def check_setting(name: str, value: Any) -> None:
    if name == "target" and value not in TARGETS:
        raise unknown_name("target", value, TARGETS)
    if name == "dtype":
        precision(value)
    if name == "method":
        check_method(value)
