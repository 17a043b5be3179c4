"""Operations on arrays of indices."""

from __future__ import annotations

import numpy as np

from caspar.backends.cpu.native import Indices, native


def offsets(counts: Indices) -> Indices:
    """Where each of some consecutive runs starts, and where the last one ends."""
    result = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, 0, np.int64, result[1:])
    return result


def ranges(starts: Indices, counts: Indices) -> Indices:
    """The concatenation of `range(start, start + count)`."""
    ends = offsets(counts)
    return np.arange(ends[-1]) + (starts - ends[:-1]).repeat(counts)


def inverse(permutation: Indices) -> Indices:
    result = np.empty(len(permutation), np.int64)
    result[permutation] = np.arange(len(permutation))
    return result


def changes(values: Indices) -> np.ndarray:
    """Whether each value starts a run of equal ones."""
    result = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=result[1:])
    return result


def grouped(keys: Indices, count: int) -> tuple[Indices, Indices]:
    """The stable order that sorts keys below `count`, and where each key's items start in it."""
    order, starts = np.empty(len(keys), np.int64), np.zeros(count + 2, np.int64)
    _counting_sort(np.ascontiguousarray(keys, np.int64), order, starts)
    return order, starts[:-1]


@native
def _counting_sort(keys: Indices, order: Indices, starts: Indices) -> None:
    """`starts` is zeros, and one too long: each key's start moves one place back as its items are listed."""
    for key in keys[0 : len(keys)]:
        starts[key + 2] += 1
    for k in range(1, len(starts)):
        starts[k] += starts[k - 1]
    for item in range(len(keys)):
        order[starts[keys[item] + 1]] = item
        starts[keys[item] + 1] += 1
