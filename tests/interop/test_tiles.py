"""Tiles against NumPy. The interpreter shares them among a block's threads as a GPU does."""

import numpy as np
import pytest

import caspar as cp

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("m", "n", "k", "block"), [(32, 16, 8, 64), (5, 7, 3, 96)])
def test_a_tiled_product(target, m, n, k, block):
    @cp.kernel
    def kernel(a, b, out):
        i, j = cp.tid()
        total = 0
        for at in range(0, a.shape[1], k):
            left, right = cp.tile_load(a, (m, k), (i * m, at)), cp.tile_load(b, (n, k), offset=(j * n, at))
            total = cp.tile_matmul(left, right.T, total)
        cp.tile_store(out, 2 * total - total @ np.eye(n), (i * m, j * n))

    a, b, out = RNG.normal(size=(37, 20)), RNG.normal(size=(19, 20)), np.zeros((37, 19))
    cp.launch_tiled(kernel, (-(-37 // m), -(-19 // n)), a, b, out, block_dim=block, target=target)
    np.testing.assert_allclose(out, a @ b.T, atol=1e-13)


def test_all_pairs(target):
    @cp.kernel
    def kernel(points, masses, out):
        own, pull = cp.tile_load(points, 48, cp.tid() * 48), 0.0
        for first in range(0, len(points), 48):
            others, weights = cp.tile_load(points, 48, first), cp.tile_load(masses, 48, first)
            for k in range(48):
                gap = others[k] - own
                pull += gap * (weights[k] / np.sqrt(cp.tile_sum(gap * gap, 1) + 0.01) ** 3)[:, None]
        cp.tile_store(out, pull, cp.tid() * 48)

    points, masses, out = RNG.normal(size=(70, 3)), RNG.uniform(size=70), np.zeros((70, 3))
    cp.launch_tiled(kernel, 2, points, masses, out, block_dim=32, target=target)
    gaps = points - points[:, None]
    np.testing.assert_allclose(out, (gaps * (masses / ((gaps**2).sum(2) + 0.01) ** 1.5)[..., None]).sum(1))


def test_sums_of_structs_and_what_a_block_does_once(target, capsys):
    @cp.kernel
    def kernel(bodies, sums, heavy, tickets, count):
        i = cp.tid()
        tile = cp.tile_load(bodies, 100, i * 100)
        sums[i] = cp.tile_sum(tile)
        heavy[i] += cp.tile_sum(tile.mass > 0.5)
        cp.tile_store(tickets, 0 * tile.mass + cp.atomic_add(count, 0, 1), (i, 0))
        print(i)

    bodies = np.zeros(250, [("mass", "f4"), ("momentum", "f8", 3), ("charge", "i8")])
    bodies["mass"], bodies["momentum"], bodies["charge"] = RNG.uniform(size=250), RNG.normal(size=(250, 3)), 2**53 + 1
    sums, heavy, tickets, count = np.zeros(3, bodies.dtype), np.ones(3, int), np.zeros((3, 100)), np.zeros(1, int)
    cp.launch_tiled(kernel, 3, bodies, sums, heavy, tickets, count, block_dim=96, target=target)
    for name in bodies.dtype.names:
        np.testing.assert_allclose(sums[name], np.add.reduceat(bodies[name], [0, 100, 200]), rtol=1e-6)
    assert sums["charge"][0] == 100 * (2**53 + 1) and capsys.readouterr().out == "0\n1\n2\n"
    assert (heavy == 1 + np.add.reduceat(1 * (bodies["mass"] > 0.5), [0, 100, 200])).all()
    assert count == 3 and (np.sort(tickets, 0) == np.arange(3)[:, None]).all()


def test_variables_keep_their_values(target):
    def steps(a, b):
        for k in range(5):
            old = a
            a, b = b.T + a[0], a
            if k % 2:
                b = b - old[::-1]
        return a * b

    @cp.kernel
    def kernel(a, b):
        cp.tile_store(a, steps(cp.tile_load(a, (6, 6)), cp.tile_load(b, (6, 6))))

    a, b = RNG.normal(size=(2, 6, 6))
    expected = steps(a, b)
    cp.launch_tiled(kernel, 1, a, b, block_dim=32, target=target)
    np.testing.assert_allclose(a, expected)


def test_an_index_outside_a_tile_raises_with_its_line(target):
    @cp.kernel
    def kernel(x, k):
        tile = cp.tile_load(x, 8)
        x[0] = tile[k]

    cp.launch_tiled(kernel, 1, x := np.arange(20.0), -1, target=target)
    with pytest.raises(IndexError, match="out of range for a tile") as caught:
        cp.launch_tiled(kernel, 1, x, 8, target=target)
    assert caught.value.line == kernel.__wrapped__.__code__.co_firstlineno + 3
    with pytest.raises(cp.ModelError, match="launch_tiled"):
        cp.launch(kernel, 1, x, 0, target=target)
