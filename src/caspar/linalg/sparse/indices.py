"""Operations on arrays of indices."""

from __future__ import annotations

import numpy as np

from caspar.backends.cpu.native import Indices


def offsets(counts: Indices) -> Indices:
    """Where each of some consecutive runs starts, and where the last one ends."""
    result = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=result[1:])
    return result


def ranges(starts: Indices, counts: Indices) -> Indices:
    """The concatenation of `range(start, start + count)`."""
    ends = offsets(counts)
    return np.arange(ends[-1]) + np.repeat(starts - ends[:-1], counts)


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
    packed = keys.astype(np.int64, copy=False) << 32 | np.arange(len(keys))  # several times quicker than `argsort`
    return np.sort(packed) & 0xFFFFFFFF, offsets(np.bincount(keys, minlength=count))
