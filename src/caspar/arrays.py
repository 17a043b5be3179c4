"""The user's data as a plain array. What `numpy.asarray` would drop or change, such as a mask or a unit, is refused."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from caspar.copies import copy_into
from caspar.errors import ModelError, NotReal

#: Slack before and after each host array, in bytes: a SIMD load may reach past either end in lanes that are masked.
MARGIN = 128
#: A copy of so many numbers gets those margins, so that programs need no copy of their own.
LARGE = 1 << 14
#: DLPack's numbers for memory that a GPU owns, and for managed memory.
_ON_GPU = (2, 13)
_NUMBERS = frozenset([float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_])
_MISSING = (
    "has {} entries, which hold no number. Leave those rows out of all the arrays, as in `y[keep]` with "
    "`keep = {}`, or replace them with {}"
)
_TEXT = "must be real numbers, not text. Convert it with astype(float)"
#: By NumPy's letter for a kind of type.
_NOT_REAL = {
    "c": "must be real numbers, not complex ones. Pass the real and imaginary parts apart: for a complex unknown or "
    "parameter, make two real ones and write `a + 1j * b`",
    "m": "must be real numbers, not durations. Divide by a unit, as in `dt / numpy.timedelta64(1, 's')`",
    "M": "must be real numbers, not dates. Count from a start, as in `(t - t.min()) / numpy.timedelta64(1, 's')`",
    "V": "must be real numbers, not records. Pick a field, as in `a['name']`",
    **dict.fromkeys("SUT", _TEXT),
}


def gpu_of(x: Any) -> int | None:
    """The number of the GPU that holds x, if one holds all of it and can share it."""
    if type(x) is np.ndarray or not hasattr(x, "__dlpack_device__"):
        return None
    try:
        kind, number = x.__dlpack_device__()
    except (BufferError, ValueError):  # it is sharded, or on a device that DLPack does not know
        return None
    return int(number) if kind in _ON_GPU else None


def on_host(x: Any) -> Any:
    """x, or a copy that NumPy can read."""
    if type(x) is np.ndarray:
        return x
    if hasattr(x, "detach"):  # PyTorch; NumPy has no bfloat16
        tensor = x.detach().cpu().to_dense()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
    return x.get() if hasattr(x, "__dlpack_device__") and hasattr(x, "get") else x


def as_numpy(x: Any, what: str) -> np.ndarray:
    """Booleans, integers or floats on the host. They may share memory with x."""
    array = x if type(x) is np.ndarray else unwrapped(x, what)
    kind = array.dtype.kind
    if kind in "fiub":
        return array
    if kind == "O":
        return np.array([_number(item, what) for item in array.flat]).reshape(array.shape)
    if not np.can_cast(array.dtype, float):  # as JAX's bfloat16 can be
        raise (NotReal if kind == "c" else ModelError)(f"{what} {_NOT_REAL[kind]}")
    return array.astype(float)


def as_floats(x: Any, what: str) -> np.ndarray:
    """A float64 copy, in which no integer has been rounded."""
    plain = type(x) in (list, tuple) and _NUMBERS.issuperset(map(type, x))  # a control loop's parameters, for one
    if plain and (array := np.array(x)).dtype.char == "d":
        return array
    if plain and min(x) > -(2**53) and max(x) < 2**53:
        return array.astype(float)
    array = as_numpy(array if plain else x, what)
    floats = array.astype(float, "C") if array.size < LARGE else _with_margins(array)
    if array.dtype.kind in "iu" and np.vdot(floats, floats) >= 2.0**106:
        large = array[abs(floats) >= 2.0**53].tolist()
        if rounded := next((n for n in large if float(n) != n), None):
            raise ModelError(
                f"{what} holds the integer {rounded}, which float64 would round, as it is past 2**53. "
                "Subtract an offset first, or round on purpose with astype(float)"
            )
    return floats


def _with_margins(array: np.ndarray) -> np.ndarray:
    room = np.empty(array.size + 3 * MARGIN // 8)
    start = (MARGIN + -room.ctypes.data % MARGIN) // 8
    copy = room[start : start + array.size].reshape(array.shape)
    room[:start] = room[start + array.size :] = 0
    return copy_into(copy, array)


def has_margins(array: np.ndarray) -> bool:
    """Whether it is all of a large copy that `as_floats` has made."""
    room = array.base
    whole = isinstance(room, np.ndarray) and room.nbytes == array.nbytes + 3 * MARGIN and array.flags.c_contiguous
    return whole and array.ctypes.data == room.ctypes.data + MARGIN + -room.ctypes.data % MARGIN  # type: ignore[union-attr]


def unwrapped(x: Any, what: str) -> np.ndarray:
    """An array of any type, out of a container that adds no meaning to it."""
    try:
        return np.asarray(_contents(x, what))
    except ModelError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{what} must be real numbers in a regular array: {error}") from None


def _contents(x: Any, what: str) -> Any:
    if type(x) in _NUMBERS or type(x) is np.ndarray:
        return x
    if isinstance(x, (list, tuple, deque)):
        return x if _NUMBERS.issuperset(map(type, x)) else [_contents(item, what) for item in x]
    if hasattr(x, "tocoo"):
        raise ModelError(f"{what} is a sparse matrix, which only works in `@`. For anything else, use its toarray()")
    owner = x if isinstance(x, np.ndarray) else type(x)  # a table may have a column of that name
    unit = next((getattr(x, name) for name in ("units", "unit") if hasattr(owner, name)), None)
    if unit is not None and not isinstance(unit, str):  # pandas names the resolution of its times so
        raise ModelError(f"{what} has units ({unit}), and a formula has none. Pass its magnitude in the unit you mean")
    if hasattr(x, "get_mask") or (isinstance(x, np.ndarray) and np.any(getattr(x, "mask", False))):
        raise ModelError(f"{what} {_MISSING.format('masked', '~numpy.ma.getmaskarray(y)', 'y.filled(value)')}")
    if hasattr(type(x), "isna") and _has_missing(x):
        raise ModelError(f"{what} {_MISSING.format('missing (NA)', 'y.notna()', 'y.fillna(value)')}")
    if hasattr(type(x), "hessian"):  # before NumPy takes it apart, entry by entry
        raise ModelError(f"{what} must be real numbers, not a formula. Use caspar.evaluate(e) to get them")
    return on_host(x)


def _has_missing(x: Any) -> bool:
    """Whether pandas would turn a missing entry into NaN. In a column of NumPy's floats, NaN is just that."""
    if x.ndim > 1:
        return any(_has_missing(column) for _, column in x.items())
    return not isinstance(x.dtype, np.dtype) and x.dtype.kind not in "mM" and bool(x.isna().any())


def _number(item: Any, what: str) -> Any:
    """An entry of an array of objects."""
    if type(item) in _NUMBERS and (type(item) is not int or abs(item) < 2**63):
        return item
    if (array := unwrapped(item, what)).dtype != object and not array.ndim:
        return as_numpy(array, what)[()]
    try:
        return float(item)
    except (TypeError, ValueError, OverflowError):
        kind = "M" if hasattr(item, "toordinal") else "m" if hasattr(item, "total_seconds") else ""
        fault = _NOT_REAL.get(kind, f"must be real numbers in a regular array; got {item!r:.50}")
        raise ModelError(f"{what} {fault}") from None
