import numpy as np
import pytest
from scipy import ndimage

import caspar as cp

FAR = np.array([2**31 - 40, -(2**31) + 10, 2**22])


def scattered(seed, shift=0):
    """A dense grid with a margin of background, and the cells of a third of it."""
    rng, grid = np.random.default_rng(seed), np.full((24, 24, 24), 7.0)
    cells = np.argwhere(rng.uniform(size=(12, 12, 12)) < 0.3) + 6
    grid[*cells.T] = values = rng.normal(size=len(cells))
    return grid, cells + shift, values, rng.integers(2 * 64, 21 * 64, (300, 3)) / 64


@pytest.mark.parametrize("shift", [-11, FAR], ids=["around the origin", "far"])
def test_it_is_the_dense_grid(shift):
    grid, cells, values, points = scattered(0, shift)
    volume = cp.Volume(cells, np.c_[values, -values], background=[7, -7])
    linear, cubic = (cp.evaluate(volume.sample(points + shift, method)) for method in ("linear", "cubic"))
    np.testing.assert_allclose(linear, ndimage.map_coordinates(grid, points.T, order=1)[:, None] * [1, -1], atol=1e-13)
    np.testing.assert_allclose(cubic[:, 0], cp.evaluate(cp.interpolate(grid, *points.T, method="cubic")), atol=1e-13)
    outside = cp.evaluate(volume.sample([[1e300, 0, 0], [0, -np.inf, 0], [np.nan, 0, 0]]))[:, 0]
    np.testing.assert_array_equal(outside, [7, 7, np.nan])


def test_every_cell_is_found_among_lattices_and_strays():
    rng, lattice = np.random.default_rng(0), np.indices((12, 12, 12)).reshape(3, -1).T
    for cells in (lattice * 2**17, lattice * 8, rng.integers(-(10**9), 10**9, (3000, 3)), lattice[:1], lattice[:0]):
        volume = cp.Volume(cells, values := 1.0 + np.arange(len(cells)))
        found = cp.evaluate(volume.sample(np.r_[cells, cells + 1, [[-5, 0, 0]]]))
        np.testing.assert_array_equal(found, np.r_[values, 0 * values, 0])


def test_a_kernel_samples_it_and_a_rebuild_compiles_nothing(target):
    @cp.kernel
    def kernel(volume, points, out):
        out[cp.tid()] = volume.sample(points[cp.tid()])

    volume, out, entries = cp.Volume([[0, 0, 0]], [1], background=7, capacity=600), np.zeros(300), []
    for seed in (1, 2):
        grid, cells, values, points = scattered(seed)
        volume.rebuild(cells, values)
        cp.launch(kernel, 300, volume, points.astype(np.float32), out, target=target)
        np.testing.assert_allclose(out, ndimage.map_coordinates(grid, points.T, order=1), atol=1e-6)
        entries.append(list(kernel._translations.values()))
    assert entries[0] == entries[1]


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_fit_finds_the_centre_of_a_distance_field(target):
    def shell(centre):
        cells = np.indices((30, 30, 30)).reshape(3, -1).T
        distances = np.linalg.norm(cells - centre, axis=1) - 8
        return cells[abs(distances) < 5], distances[abs(distances) < 5]

    directions = np.random.default_rng(0).normal(size=(200, 3))
    surface, centre = 8 * directions / np.linalg.norm(directions, axis=1)[:, None], cp.Symbol("centre", value=[14] * 3)
    volume = cp.Volume(*shell([15, 14.5, 13.2]), background=5, capacity=20_000)
    solver = cp.Problem(cp.least_squares(volume.sample(surface + centre, "cubic"))).compile(target)
    for where in ([15, 14.5, 13.2], [13.4, 14, 15]):
        volume.rebuild(*shell(where))
        result = solver.solve()
        assert result.success and abs(result[centre] - where).max() < 1e-3


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([[0, 0, 0], [1, 0, 0], [2, 0, 0]], "capacity of 2"),
        ([[1, 2, 3]] * 2, r"\[1, 2, 3\] is given twice"),
        ([[0.5, 0, 0]], "whole"),
    ],
)
def test_a_rebuild_that_is_refused_changes_nothing(cells, cause):
    volume = cp.Volume([[0, 0, 0], [5, 5, 5]], [1, 2])
    with pytest.raises(cp.ModelError, match=cause) as caught:
        volume.rebuild(cells, np.ones(len(cells)))
    assert caught.value.file == __file__ and cp.evaluate(volume.sample([5, 5, 5])) == 2


def test_an_infinite_background_is_refused():
    with pytest.raises(cp.ModelError, match="finite"):
        cp.Volume([[0, 0, 0]], [1.0], background=np.inf)
