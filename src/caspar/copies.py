"""Copies of large arrays, on several cores. One core reaches a small part of the memory's speed, above all on pages
that are touched for the first time."""

from __future__ import annotations

from typing import Any

import numpy as np

from caspar.threads import LEAST_BYTES, on_all_cores


def copy_into(to: np.ndarray, values: np.ndarray) -> np.ndarray:
    """They have one shape, with at least one axis."""
    on_all_cores(lambda span: np.copyto(to[span], values[span], "unsafe"), len(to), to.nbytes)
    return to


def copied(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """In C's order."""
    if array.nbytes < 2 * LEAST_BYTES:
        return array.astype(dtype or array.dtype, "C")
    return copy_into(np.empty(array.shape, dtype or array.dtype), array)


def whole_rows(array: np.ndarray) -> np.ndarray:
    """A view with one entry for each row, which NumPy moves twice as fast."""
    return array.view(f"V{array.itemsize * array.shape[1]}")[:, 0]


def gathered(values: np.ndarray, rows: np.ndarray, to: np.ndarray | None = None) -> np.ndarray:
    """`values[rows]`, for rows that are in range, in a new array or in a contiguous one of any type."""
    if to is None:
        to = np.empty((len(rows), *values.shape[1:]), values.dtype)
    if values.dtype != to.dtype or (values.ndim == 1 and not values.flags.c_contiguous):
        values = copied(values, to.dtype)

    def gather(span: slice) -> None:
        if values.flags.c_contiguous:
            values.take(rows[span], 0, to[span], "clip")
        else:  # a few of a table's columns, which `take` would first copy whole
            whole_rows(to)[span] = whole_rows(values)[rows[span]]

    on_all_cores(gather, len(rows), to.nbytes)
    return to
