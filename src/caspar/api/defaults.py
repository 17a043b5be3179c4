"""The defaults of the settings, from `caspar.yaml` and the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from caspar.api.settings import BUILT_IN, FLAGS, check_setting, checked_options, threshold, whole_number
from caspar.backends.jit import flag
from caspar.errors import FormatError, ModelError, unknown_name

FILE, SECTIONS, MOST_BYTES = "caspar.yaml", ("compiler", "runtime"), 1 << 20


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
