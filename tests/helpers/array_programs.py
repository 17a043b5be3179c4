"""Seeded random programs of indexing, reshaping and reducing, which run on arrays and expressions alike."""

import numpy as np


def random_key(rng, shape):
    def end(n):
        return None if rng.random() < 0.4 else int(rng.integers(-n - 2, n + 3))

    def item(n):
        kind = rng.integers(8) if n else 0
        if kind < 4:
            return slice(end(n), end(n), [None, None, 2, -1, -3][rng.integers(5)]) if kind < 3 else slice(None)
        if kind == 4:
            return int(rng.integers(-n, n))
        return rng.integers(-n, n, [(count,), (2, 1)][kind - 5]) if kind < 7 else rng.random(n) < 0.6

    count, items = rng.choice([0, 1, 3, 35]), []
    for n in shape:
        items += [None] * (rng.random() < 0.1) + [item(n)]
    a, b = sorted(rng.integers(len(items) + 1, size=2))
    return tuple([items, items[:b], [*items[:a], ..., *items[b:]]][rng.integers(3)])


def random_step(rng, a):
    """One operation that suits an array like a, as a function of an array or an expression."""
    axis = int(rng.integers(-a.ndim, a.ndim)) if a.ndim else None
    axes = [axis, None, tuple(k for k in range(a.ndim) if rng.random() < 0.5)][rng.integers(3)]
    key, order, keep = random_key(rng, a.shape), rng.permutation(a.ndim), bool(rng.integers(2))
    other = rng.normal(size=[n if rng.random() < 0.7 else 1 for n in a.shape[rng.integers(a.ndim + 1) :]])
    matrix = rng.normal(size=(*a.shape[-1:], rng.choice([2, 34])))
    rows = rng.choice([n for n in range(1, 41) if a.size % n == 0])
    reduction = [np.sum, np.mean, np.max, np.min][rng.integers(4 if a.size else 1)]
    steps = [
        *[lambda x: x[key]] * 4,
        lambda x: np.transpose(x, order),
        lambda x: x.reshape(rows, -1),
        lambda x: x.reshape(a.shape[::-1]),
        lambda x: x.ravel(),
        lambda x: other * np.sin(x) + x,
        lambda x: np.where(x > other, x, 0.5 * other),
        lambda x: reduction(x, axis=axes, keepdims=keep),
        lambda x: np.prod(1 + 0.1 * np.cos(x), axis=axes),
        lambda x: np.cumsum(x, axis),
        lambda x: np.stack([x, 2 * x], axis or 0),
        lambda x: np.concatenate([x, a, np.flip(x)], axis),
        lambda x: x + np.flip(x),
        lambda x: x @ matrix,
        lambda x: np.diff(x, axis=axis or 0),
    ]
    return steps[rng.integers(len(steps))]


def random_program(seed, length=5):
    """A start, and a function of it that is a few random steps long."""
    rng = np.random.default_rng(seed)
    start = a = rng.normal(size=[(4,), (40,), (3, 4), (36, 2), (2, 3, 4), (2, 34, 3)][rng.integers(6)])
    steps = []
    while len(steps) < length:
        step = random_step(rng, a)
        try:
            b = np.asarray(step(a))
        except (IndexError, ValueError):
            continue
        if b.size <= 600 and b.ndim <= 4 and (b.size or rng.random() < 0.2):
            steps.append(step)
            a = b

    def program(x):
        for step in steps:
            x = step(x)
        return x

    return start, program
