"""The settings of a compile or a solve: their checks, and their defaults from `caspar.yaml` and the environment."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from caspar.backends.choose import TARGETS
from caspar.backends.jit import flag
from caspar.errors import FormatError, ModelError, unknown_name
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
FILE, SECTIONS, MOST_BYTES = "caspar.yaml", ("compiler", "runtime"), 1 << 20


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


def _number(text: str) -> float:
    if not re.fullmatch(r"[-+]?([\d_]+\.?\d*|\.\d+)(e[-+]?\d+)?|\.?inf", text, re.IGNORECASE):
        raise ValueError("a number, with a point for decimals and no commas")
    return float(text.lower().replace(".inf", "inf"))


def _bytes(text: str) -> float:
    if not (found := re.fullmatch(r"(.*?) *(?:([kmgt])(i?))?b?", text, re.IGNORECASE)):
        raise ValueError("a size, such as 4 GB")
    return round(_number(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index((found[2] or " ").lower()))


def _bytes_with_unit(text: str) -> float:
    """A pool is often counted in MB, so a bare number could mean either."""
    if not text[-1].isalpha():
        raise ValueError("a size with its unit, such as 1024 MB")
    return _bytes(text)


_COMPILE: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("target", "dtype", "method"), str.lower),
    "device": lambda text: int(text) if text.isdecimal() else text,
}
_OPTIONS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("threads", "block_size", "max_registers", "history", "sparsity_threshold"), _number),
    **dict.fromkeys(FLAGS, flag),
    **dict.fromkeys(("linear_solver", "factorize_on", "hessian"), str.lower),
    "memory_limit": _bytes,
}
_SOLVE: dict[str, Callable[[str], Any]] = dict.fromkeys(("max_iter", "tol", "tol_grad", "time_limit"), _number)
_READERS = _COMPILE | _OPTIONS | _SOLVE | {"debug": flag}
#: Other names that the file and the environment may use.
_SYNONYMS = {"max_kernel_size": "block_size", "memory_pool_size": "memory_limit", "max_iterations": "max_iter"}
_READERS |= {"max_kernel_size": _number, "memory_pool_size": _bytes_with_unit, "max_iterations": _number}


def check_setting(name: str, value: Any) -> None:
    if name == "target" and value not in TARGETS:
        raise unknown_name("target", value, TARGETS)
    if name == "dtype":
        precision(value)
    if name == "method":
        check_method(value)


class Defaults:
    """The file is $CASPAR_CONFIG, or else the one in the working folder. A setting's variable is CASPAR_<NAME>."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        path = os.environ.get("CASPAR_CONFIG") or FILE
        in_file, in_environment = dict[str, str](), dict[str, str]()
        for line, name, text in _entries(path) if path != FILE or os.path.exists(path) else ():
            try:
                self._take(name, text, in_file)
            except ModelError as error:
                raise FormatError(path, line, error.message) from None
        for name in _READERS:
            try:
                self._take(name, os.environ.get(variable := f"CASPAR_{name.upper()}", "").strip(), in_environment)
            except ModelError as error:
                raise ModelError(f"{variable}: {error.message}") from None

    def _take(self, spelling: str, text: str, spellings: dict[str, str]) -> None:
        """`spellings` has those of the settings that came from the same place."""
        if spelling not in _READERS:
            raise unknown_name("setting", spelling, _READERS)
        if text.lower() in ("", "~", "null", "none"):
            return
        name = _SYNONYMS.get(spelling, spelling)
        if (other := spellings.setdefault(name, spelling)) != spelling:
            raise ModelError(f"{other} and {spelling} are one setting. Give only one of them")
        try:
            value = _READERS[spelling](text)
            check_setting(name, value)
            if name in _SOLVE:
                value = whole_number(value, name, 0) if name == "max_iter" else threshold(value, name, 0)
            self.values[name] = checked_options({name: value})[name] if name in _OPTIONS else value
        except ModelError as error:
            raise ModelError(error.message.replace(name, spelling, 1)) from None
        except (ValueError, OverflowError) as error:
            raise ModelError(f"{spelling} must be {error}; got {text!r}") from None

    def under(self, **arguments: Any) -> list[Any]:
        """Each argument, or its setting if the caller left it out."""
        return [self.values.get(name, BUILT_IN[name]) if x is None else x for name, x in arguments.items()]

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name in _OPTIONS}

    def solve_arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name in _SOLVE or name == "debug"}


def _entries(path: str) -> Iterator[tuple[int, str, str]]:
    """The line, name and text of each setting. All are read as text, since YAML takes 1e-8 for one anyway."""
    import yaml

    def pairs(node: Any, what: str) -> Iterator[tuple[int, str, Any]]:
        if node is not None and node.value != "" and not isinstance(node, yaml.MappingNode):
            raise FormatError(path, node.start_mark.line + 1, f"{what} must hold lines like `name: value`")
        for key, value in node.value if node else ():
            yield key.start_mark.line + 1, str(key.value).lower().replace("-", "_"), value

    try:
        with Path(path).open("rb") as file:
            if len(content := file.read(MOST_BYTES + 1)) > MOST_BYTES:
                raise FormatError(path, None, f"the file is longer than the limit of {MOST_BYTES:,} bytes")
        root, seen = yaml.compose(content, yaml.BaseLoader), set()
    except yaml.MarkedYAMLError as error:
        raise FormatError(path, error.problem_mark.line + 1, f"this is not YAML: {error.problem}") from None
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise FormatError(
            path, None, getattr(error, "strerror", None) or f"cannot be read as UTF-8 YAML: {error}"
        ) from None
    for line, section, settings in pairs(root, "the file"):
        if section not in SECTIONS:
            raise FormatError(path, line, f"{unknown_name('section', section, SECTIONS).message}, and indent settings")
        for line, name, value in pairs(settings, section):
            if name in seen or not isinstance(value, yaml.ScalarNode):
                raise FormatError(path, line, f"{name} must have one value, given once")
            seen.add(name)
            yield line, name, value.value.strip()
