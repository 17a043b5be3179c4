"""The labels of pandas's rows and columns. Entries are paired by position, so the labels must agree."""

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
        if not a.equals(b):
            raise ModelError(
                "Two pandas objects in this formula have different labels, or the same in different orders. pandas "
                "would pair their entries by label, and an expression pairs them by position. Match them first with "
                "align or reindex_like, or use to_numpy() to pair by position"
            )
    return tuple(b if a is None else a for a, b in zip_longest(first, second))
