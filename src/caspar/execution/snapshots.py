"""Copies of an array that grows. A result needs its parameters as they were, yet a step should not copy them all."""

from __future__ import annotations

from weakref import WeakValueDictionary

import numpy as np

#: So many numbers are copied in about the time of one call.
SMALL = 4096
#: By identity, the arrays whose entries are written once, and whose views all start with them.
_stores: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()


def first_difference(a: np.ndarray, b: np.ndarray) -> int:
    """Of two flat arrays of one type, bit for bit. It is the shorter's length if that starts the other."""
    n = min(len(a), len(b))
    if a.base is not None and _stores.get(id(a.base)) is b.base is a.base:
        return n
    if n <= SMALL and a[:n].tobytes() == b[:n].tobytes():  # which is quicker than NumPy's comparison
        return n
    if a.dtype == np.float64:
        a, b = a.view(np.int64), b.view(np.int64)
    differ = a[:n] != b[:n]
    return first if n and differ[first := int(differ.argmax())] else n


class Snapshots:
    """Copies that only add entries to an earlier one share its memory."""

    def __init__(self) -> None:
        self._bytes, self._store, self._used = bytearray(), np.zeros(0), 0

    def of(self, array: np.ndarray) -> np.ndarray:
        """A read-only copy of an array of float64."""
        if array.size <= SMALL:
            (copy := array.copy()).setflags(write=False)
            return copy
        flat, n, used = array.ravel(), array.size, self._used
        if n > len(self._store) or not self._bytes.startswith(flat[:used].data):  # which is memcmp
            self._bytes, used = bytearray(2 * flat.nbytes), 0
            self._store = np.frombuffer(self._bytes)
            _stores[id(self._store)] = self._store
        self._store[used:n], self._used = flat[used:], max(n, used)
        (copy := self._store[:n].reshape(array.shape)).setflags(write=False)
        return copy
