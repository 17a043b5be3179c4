"""Kernels against the same functions run by Python."""

import math
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import caspar as cp
from caspar import atomic_add, tid

GAIN, TABLE = 2.0, np.array([[1, 2], [3, 5], [8, 13]])


def agree(kernel, dim, target, *args):
    """The last argument is written."""
    module, expected = sys.modules[__name__], args[-1].copy()
    with pytest.MonkeyPatch.context() as patch:
        for index in np.ndindex(dim):
            patch.setattr(module, "tid", lambda index=index: index if isinstance(dim, tuple) else index[0])
            kernel(*(x.tolist() if isinstance(x, np.ndarray) and x.ndim == 1 else x for x in args[:-1]), expected)
    cp.launch(kernel, dim, *args, target=target)
    np.testing.assert_allclose(args[-1], expected, rtol=1e-14, atol=0)
    assert expected.dtype.kind == "f" or (args[-1] == expected).all()


def test_integers_keep_pythons_meaning(target):
    @cp.kernel
    def work(a, b, big, out):
        i = tid()
        x, y = a[i], b[-1 - i]
        out[i, 0], out[i, 1], out[i, 2] = x % y, x // y, round(x / 2)
        out[i, 3], out[i, 4] = x**3 + 3 ** abs(y * 5), big + 2**40 * x + 9_007_199_254_740_993
        out[i, 5] = (x >> 1) ^ (y << 40) | ~x & 12
        out[i, 6] = int(x / 3) + math.floor(x / 3) + max(x, y, 0) + (x or y) + (0 < x <= y) + TABLE[i % 3][-1]

    a, b = np.array([-7, 7, 5, 0, -5, 1]), np.array([7, 2, -1, 3, -3, 3], np.int32)
    agree(work, 6, target, a, b, 2**60 + 1, np.zeros((6, 7), np.int64))


def collatz(n):
    steps = 0
    while True:
        if n == 1:
            return steps, 0.5
        n, steps = (n // 2 if n % 2 == 0 else 3 * n + 1), steps + 1
        if steps > 20:
            last = n
            break
    return -1, last


def test_branches_loops_and_helpers(target):
    @cp.kernel
    def work(x, out):
        i, j = tid()
        total = 0
        for k in range(len(x) - 1, i, -2):
            if x[k] < 0:
                continue
            for m, value in enumerate(x):
                if m > k + j:
                    break
                total += value % 0.7 - value // -0.3
        if j + 5 < len(x) and x[j + 5] > 0:
            sign = 1
        elif i == 2:
            return
        else:
            sign = -2.5
        steps, last = collatz(i + 3 * j + 1)
        out[i, j] = sign * total + steps + last + math.hypot(i, j)

    agree(work, (4, 5), target, np.random.default_rng(0).normal(size=8), np.zeros((5, 8))[:4, ::-1])


@dataclass
class Spring:
    rest: np.ndarray
    stiffness: float

    def force(self, i, position):
        x, y = self.rest[i]
        return self.stiffness * (position - x * y)


def test_dataclasses_atomics_and_constants(target, monkeypatch):
    @cp.kernel
    def work(spring, bins, order, total):
        i = tid()
        order[atomic_add(bins, 3, 1)] = i
        atomic_add(bins, i % 3, 1)
        atomic_add(total, 0, GAIN * spring.force(i, 1.0))

    rest = np.random.default_rng(0).integers(0, 9, (5000, 2)).astype(np.float32)
    for gain in (2.0, 3.0):
        monkeypatch.setattr(sys.modules[__name__], "GAIN", gain)
        bins, order, total = np.zeros(4, np.int64), np.zeros(5000, np.int32), np.zeros(1)
        cp.launch(work, 5000, inputs=[Spring(rest, 4.0)], outputs=[bins, order, total], target=target)
        assert bins.tolist() == [1667, 1667, 1666, 5000] and sorted(order) == list(range(5000))
        assert total[0] == gain * 4 * (1 - rest.prod(axis=1)).sum()


def test_errors_at_run_time_name_their_line(target):
    @cp.kernel
    def work(x, n):
        x[tid()] = 7 // n

    line, x = work.__wrapped__.__code__.co_firstlineno + 2, np.zeros(8)
    with pytest.raises(IndexError, match=f"out of range for 'x'.*:{line}"):
        cp.launch(work, 5, x[:4], 2, target=target)
    assert x.tolist() == [3] * 4 + [0] * 4
    with pytest.raises(ZeroDivisionError, match=f":{line}"):
        cp.launch(work, 1, x, 0, target=target)


def unset(x):
    if x[0] > 0:
        y = 1
    x[0] = y


def unset_after_a_loop(x):
    for k in range(len(x)):
        y = k
    x[0] = y


def comprehension(x):
    x[0] = 1
    x[1] = 2
    x[2] = sum([2 * k for k in range(3)])


def recursive(x):
    x[0] = 1
    x[1] = 2
    recursive(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (unset, "'y' may be unset"),
        (unset_after_a_loop, "unset"),
        (comprehension, "not supported"),
        (recursive, "itself"),
    ],
)
def test_what_cannot_be_translated_names_its_line(function, cause):
    with pytest.raises(cp.ModelError, match=cause) as error:
        cp.launch(cp.kernel(function), 1, np.zeros(3))
    assert (error.value.file, error.value.line) == (__file__, function.__code__.co_firstlineno + 3)


@pytest.mark.cuda
def test_arrays_on_a_gpu_change_in_place_past_32_bits():
    import torch

    @cp.kernel
    def mark(x, start):
        x[start + tid()] += 1

    x = torch.zeros(2**32 + 8, dtype=torch.uint8, device="cuda")
    for _ in range(2):
        cp.launch(mark, 4, x, 2**32 + 4)
    assert x[-5:].tolist() == [0, 2, 2, 2, 2] and not x[:9].any()
