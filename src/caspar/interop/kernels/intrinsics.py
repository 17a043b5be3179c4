"""The functions that a kernel can call, besides Python functions of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.interop.kernels.values import ArrayView, Unsupported, number
from caspar.ir.scalar.node import BOOL, F32, INT, REAL, Node, cast, const, finite, make, maximum, minimum, select
from caspar.model import elementwise


def tid() -> Any:
    """In a kernel: this thread's number, or a tuple of them if `dim` is one."""
    raise ModelError("tid() has a value only in a kernel that is run by launch")


def atomic_add(array: Any, *index_and_value: Any) -> Any:
    """In a kernel: `atomic_add(array, i, ..., value)` adds to an entry safely, and returns what it held before."""
    raise ModelError("atomic_add works only in a kernel that is run by launch")


def atomic_min(array: Any, *index_and_value: Any) -> Any:
    """In a kernel: as `atomic_add`, but the entry becomes the lesser of itself and the value."""
    raise ModelError("atomic_min works only in a kernel that is run by launch")


def atomic_max(array: Any, *index_and_value: Any) -> Any:
    """In a kernel: as `atomic_add`, but the entry becomes the greater of itself and the value."""
    raise ModelError("atomic_max works only in a kernel that is run by launch")


def tile_load(array: Any, shape: Any, offset: Any = 0) -> Any:
    """Under `launch_tiled`: a tile of a constant shape, from `offset` on. What lies outside the array is zero."""
    raise ModelError("tile_load works only in a kernel that is run by launch_tiled")


def tile_store(array: Any, tile: Any, offset: Any = 0) -> None:
    """Under `launch_tiled`: write a tile from `offset` on. What falls outside the array is left out."""
    raise ModelError("tile_store works only in a kernel that is run by launch_tiled")


def tile_sum(tile: Any, axis: int | None = None) -> Any:
    """Under `launch_tiled`: the sum of a tile's entries, or a tile of the sums along an axis. Structs add by field."""
    raise ModelError("tile_sum works only in a kernel that is run by launch_tiled")


def tile_matmul(a: Any, b: Any, start: Any = 0) -> Any:
    """Under `launch_tiled`: the tile start + a @ b."""
    raise ModelError("tile_matmul works only in a kernel that is run by launch_tiled")


def items_of(x: Any) -> tuple[Any, ...]:
    """Of a tuple, or of a short row."""
    if isinstance(x, ArrayView) and x.shape[0].op == "const":
        return tuple(x.item(const(k)) for k in range(x.shape[0].value))
    if not isinstance(x, tuple):
        raise Unsupported("Only a tuple or a short row of an array can be taken apart")
    return x


def _real(op: str, double: bool, *args: Any) -> Node:
    """`math` works in float64 whatever it is given."""
    return make(op, *(cast(number(x), REAL) if double or number(x).type < REAL else number(x) for x in args))


def _whole(op: str, x: Any) -> Node:
    return cast(x if (x := number(x)).type <= INT else make(op, x), INT)


def _extreme(better: Callable[[Node, Node], Node], *args: Any) -> Node:
    return reduce(lambda a, b: select(better(b, a), b, a), map(number, items_of(args[0]) if len(args) == 1 else args))


def _abs(x: Any) -> Node:
    return maximum(x, -x) if (x := number(x)).type <= INT else abs(x)


#: Those that take a tuple or a row whole.
OF_ITEMS: dict[Any, Callable[..., Any]] = {
    min: partial(_extreme, Node.__lt__),
    max: partial(_extreme, Node.__gt__),
    sum: lambda items, start=0: sum(map(number, items_of(items)), number(start)),
    len: lambda x: x.shape[0] if isinstance(x, ArrayView) else len(items_of(x)),
}


@cache
def entrywise() -> dict[Any, Callable[..., Any]]:
    """Those of numbers, which are applied to each entry of a vector or a tile."""
    table: dict[Any, Callable[..., Any]] = {}
    names = "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh exp expm1 log log10 log1p sqrt hypot erf"
    for name in names.split():
        table[getattr(math, name)] = partial(_real, name, True)
        table |= {getattr(x, name, getattr(elementwise, name)): partial(_real, name, False) for x in (np, elementwise)}
    for library in (np, elementwise):
        table |= {getattr(library, name): partial(_real, name, False) for name in ("floor", "ceil", "round", "sign")}
        table[library.minimum] = lambda a, b: minimum(number(a), number(b))
        table[library.maximum] = lambda a, b: maximum(number(a), number(b))
        table[library.clip] = lambda x, low, high: minimum(maximum(number(x), number(low)), number(high))
        table[library.where] = lambda *args: select(*map(number, args))
        table[library.abs] = _abs
    for library in (math, np):
        table[library.isnan] = lambda x: ~number(x).eq(number(x))
        table[library.isinf] = lambda x: _abs(x).eq(math.inf)
        table[library.isfinite] = lambda x: finite(number(x))
        table[library.log2] = lambda x: _real("log", True, x) / math.log(2)
    table[math.log] = lambda x, base=None: _real("log", True, x) / (1 if base is None else _real("log", True, base))
    table |= {math.floor: partial(_whole, "floor"), math.ceil: partial(_whole, "ceil"), round: partial(_whole, "round")}
    table |= {math.pow: partial(_real, "pow", True), math.fabs: partial(_real, "abs", True), abs: _abs}
    casts = {int: INT, math.trunc: INT, np.int64: INT, float: REAL, np.float64: REAL, np.float32: F32, bool: BOOL}
    return table | {name: lambda x, to=to: cast(number(x), to) for name, to in casts.items()}
