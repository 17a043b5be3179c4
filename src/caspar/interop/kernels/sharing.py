"""Which variables would share an array's numbers in NumPy.

A vector is a value here, so `v += w` cannot change the arrays that share v. It is refused wherever NumPy would change
one. A variable is known by the calls that lead to it, and its name.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.values import ArrayView, Vector, is_sequence


def sharers_of(x: Any) -> frozenset[Any]:
    return frozenset().union(*map(sharers_of, x)) if is_sequence(x) else getattr(x, "sharers", frozenset())


def shared(x: Any, sharers: Collection[Any]) -> Any:
    """With more sharers for each array in it."""
    if isinstance(x, ArrayView):
        return replace(x, sharers=x.sharers.union(sharers))
    if not isinstance(x, Vector):
        return type(x)(shared(item, sharers) for item in x) if is_sequence(x) else x
    (vector := Vector(shared(row, sharers) for row in x)).group, vector.sharers = x.group, x.sharers.union(sharers)
    return vector


def named(thread: Thread, name: str, value: Any) -> Any:
    """The value, as a variable holds it. Others of the same call that hold it are noted, for the next attempt too."""
    own = (calls := tuple(thread.calls)), name
    thread.guesses |= {("aliased", other): True for other in sharers_of(value) - {own} if other[0] == calls}
    return shared(value, [own])


def is_shared(thread: Thread, name: str, value: Any) -> bool:
    """Whether in NumPy a variable of an open call, or the caller, would see a change to this variable."""
    own = (calls := tuple(thread.calls)), name
    others = (other for other, _ in sharers_of(value) - {own})
    return ("aliased", own) in thread.guesses or any(other == calls[: len(other)] for other in others)
