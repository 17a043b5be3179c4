"""`CustomKernel`: a user's C function as an operation of the table."""

from __future__ import annotations

import ctypes
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from caspar.backends.cpu import toolchain
from caspar.errors import CompileError, ModelError, NotCompiled
from caspar.ir.scalar.node import OPS, Node, Op, is_number, make, maximum, total
from caspar.model.expr import Expr, apply, asexpr, spelled

#: The relative step of the central differences that stand in for derivatives past the last given.
STEP = 2.0**-17
_NOISE = re.compile(
    r'//.*|/\*[\s\S]*?\*/|^\s*#\s*include\s*<c?(math|stdlib|float)(\.h)?>|extern\s*"C"(?!\s*\{)', re.MULTILINE
)
_QUALIFIERS = re.compile(r"\b(static|inline|__device__|__host__|__forceinline__|__constant__)\b")


class CustomKernel:
    """`source` defines `double name(double, ...)`, in C that is also CUDA. Calling this applies it entry by entry.

    `gradient` names a function with the same arguments for the derivative by each, and `hessian` one for each pair.
    None in either is zero. Without `hessian`, second derivatives are differences of the first.
    """

    def __init__(
        self,
        name: str,
        source: str,
        gradient: str | Sequence[str | None] | None = None,
        hessian: str | Sequence[Sequence[str | None]] | None = None,
    ) -> None:
        self.name, self.source = name, source
        self.gradient = None if gradient is None else [gradient] if isinstance(gradient, str) else list(gradient)
        self.hessian = (
            None if hessian is None else [[hessian]] if isinstance(hessian, str) else list(map(list, hessian))
        )
        self._prefix = "user" + hashlib.sha256(repr(self.definition).encode()).hexdigest()[:12] + "_"
        self._text, arities = _prefixed(source, self._prefix)
        self.arity = arities.get(name, 0)
        lists = [x for x in (self.gradient, self.hessian, *(self.hessian or [])) if x is not None]
        if not self.arity or any(len(x) != self.arity for x in lists):
            raise ModelError(f"The source must define {name}(double, ...), with a derivative listed for each argument")
        self._functions = list(dict.fromkeys([name, *(f for x in lists for f in x if isinstance(f, str))]))
        for function in self._functions:
            if arities.get(function) != self.arity:
                raise ModelError(f"The source must define {function} with the {self.arity} arguments of {name}")
        self._op = OpName(self._register(name, self.gradient, ()))
        self._op.kernel = self

    @property
    def definition(self) -> tuple[Any, ...]:
        return self.name, self.source, self.gradient, self.hessian

    def __reduce__(self) -> tuple[Any, ...]:
        return CustomKernel, self.definition

    def __call__(self, *args: Any) -> Expr:
        return spelled(apply(self._op, *self._counted(args)), self.name, *map(asexpr, args))

    def on_nodes(self, *args: Node) -> Node:
        return make(self._op, *self._counted(args))

    def _counted(self, args: Sequence[Any]) -> Sequence[Any]:
        if len(args) != self.arity:
            raise ModelError(f"{self.name} takes {self.arity} arguments, and was given {len(args)}")
        return args

    def _register(self, function: str, slopes: Sequence[str | None] | None, path: tuple[int, ...]) -> str:
        """An operation for a function, and for each derivative that is given. `path` says which derivative it is."""
        op, deeper = self._prefix + "_".join([function, *map(str, path)]), self.hessian if not path else None
        known = [f and self._register(f, deeper[k] if deeper else None, (*path, k)) for k, f in enumerate(slopes or [])]

        def slope(k: int, x: Sequence[Node]) -> Any:
            if slopes is not None:
                return make(str(known[k]), *x) if known[k] else 0.0
            if not path:
                raise ModelError(f"{self.name} has no derivative. Give CustomKernel its `gradient`")
            h = make("freeze", STEP * maximum(abs(x[k]), 1e-2))
            ahead, behind = (make(op, *x[:k], x[k] + sign * h, *x[k + 1 :]) for sign in (1, -1))
            return (ahead - behind) / (2 * h)

        def tangent(y: Node, *both: Node) -> Node:
            x, dx = both[: self.arity], both[self.arity :]
            return total(slope(k, x) * d for k, d in enumerate(dx) if not is_number(d, 0)) * 1.0

        spelling = f"{self._prefix}{function}({', '.join(f'{{{k}}}' for k in range(self.arity))})"
        OPS[op] = Op(self._vectorised(function), spelling, tangent, source=self._text)
        return op

    @cached_property
    def _library(self) -> ctypes.CDLL:
        """For `evaluate` and the interpreter."""
        arguments = ", ".join(f"x[{k} * n + i]" for k in range(self.arity))
        loops = (
            f"void each_{f}(long long n, const double *x, double *y) "
            f"{{ for (long long i = 0; i < n; ++i) y[i] = {self._prefix}{f}({arguments}); }}"
            for f in self._functions
        )
        try:
            text = "\n".join(["#include <math.h>\n#define USERS static", self._text, *loops])
            return toolchain.load(toolchain.build(toolchain.compiler(), text))
        except NotCompiled:
            raise
        except CompileError as error:
            raise CompileError(
                f"The source of {self.name} does not build. {str(error).replace(self._prefix, '')}"
            ) from None

    def _vectorised(self, function: str) -> Callable[..., Any]:
        def each(*args: Any) -> Any:
            x = np.array(np.broadcast_arrays(*args), float)
            y = np.empty(x.shape[1:])
            getattr(self._library, f"each_{function}")(ctypes.c_longlong(y.size), x.ctypes, y.ctypes)
            return y[()]

        return each


class OpName(str):
    """The name of such an operation in a formula. It takes its kernel along to another process."""

    kernel: CustomKernel

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.kernel, "_op")


def _prefixed(source: str, prefix: str) -> tuple[str, dict[str, int]]:
    """The source with all that it defines renamed and marked for either target, and each function's argument count."""
    parts, names, arities = [], [], {}
    for part in _declarations(_QUALIFIERS.sub("", _NOISE.sub(lambda found: "\n" * found[0].count("\n"), source))):
        found = re.match(r"\s*(?:[\w*]+[\s*]+)+?(\w+)\s*(?:\(([^)]*)\)|[\[=;])", part)
        if part.lstrip().startswith("#"):
            names += re.findall(r"#\s*define\s+(\w+)", part)
        elif found and not re.match(r"\s*(typedef|struct|enum)\b", part):
            names.append(found[1])
            arities[found[1]] = found[2].count(",") + 1 if found[2] else 0
            part = re.sub(r"^\s*", r"\g<0>USERS ", part, count=1)
        parts.append(part)
    pattern = rf"\b({'|'.join(names) or '(?!)'})\b"
    return "#line 1\n" + re.sub(pattern, prefix + r"\1", "".join(parts)) + "\n", arities


def _declarations(text: str) -> Iterator[str]:
    """The text, cut after each directive, definition and declaration at its top level."""
    depth = start = 0
    for found in re.finditer(r"^[ \t]*#(?:.*\\\n)*.*|[{;]|\}(?:\s*\w*\s*;)?", text, re.MULTILINE):
        depth += (found[0] == "{") - found[0].startswith("}")
        if depth == 0:
            yield text[start : (start := found.end())]
    yield text[start:]
