"""The labels of pandas's rows and columns. Entries are paired by position, where pandas would pair them by label."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from caspar.errors import ModelError

#: An index of pandas for each axis, from the last.
Labels = tuple[Any, ...]


def of(x: Any) -> Labels:
    return tuple(reversed(x.axes)) if hasattr(type(x), "iloc") else ()


def merged(first: Labels, second: Labels) -> Labels:
    """Those of an elementwise result."""
    for a, b in zip(first, second):
        if not a.equals(b) and len(a) == len(b) and set(a) == set(b):
            raise ModelError(
                "Two pandas objects in this formula have the same labels in different orders, and an expression pairs "
                "entries by position. Put one in the other's order with reindex_like, or use to_numpy()"
            )
    return tuple(b if a is None else a for a, b in zip_longest(first, second))
