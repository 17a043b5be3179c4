"""Vectors, the model layer, local arrays, structs, float16, atomics, print and random numbers, against NumPy."""

import math

import numpy as np
import pytest
from scipy import ndimage, special
from scipy.spatial.transform import Rotation

import caspar as cp

RNG = np.random.default_rng(0)
GRAVITY = np.array([0, 0, -9.81])


def test_rows_are_vectors_and_matrices(target):
    def formulas(p, m, shared):
        turned = m @ p + shared.T @ np.cross(p, GRAVITY)
        total = np.zeros(3)
        for k in range(4):
            total = total + np.sin(k * p) if p[0] > 0 else total - turned[::-1]
        return np.concatenate((turned / np.linalg.norm(turned), total, np.linalg.solve(m, -p), special.erfc(p[:2])))

    @cp.kernel
    def kernel(points, matrices, shared, out):
        i = cp.tid()
        out[i, :11] = formulas(points[i], matrices[i], shared)
        out[i, 11] = np.linalg.det(matrices[i]) + np.where(points[i] > 0, points[i], 0).sum()
        points[i] += 0.5 * GRAVITY

    points, matrices, shared = RNG.normal(size=(9, 3)), RNG.normal(size=(9, 3, 3)), RNG.normal(size=(3, 3))
    expected = [[*formulas(p, m, shared), np.linalg.det(m) + p.clip(0).sum()] for p, m in zip(points, matrices)]
    cp.launch(kernel, 9, moved := points.copy(), matrices, shared, out := np.zeros((9, 12)), target=target)
    np.testing.assert_allclose(out, expected, rtol=1e-11)
    np.testing.assert_allclose(moved, points + 0.5 * GRAVITY)


def test_groups_and_interpolation_are_the_models(target):
    @cp.kernel
    def kernel(poses, points, image, out):
        i = cp.tid()
        pose = cp.SE3(poses[i])
        for _ in range(2):
            pose = pose @ cp.SE3.exp((0, 0, 0, 0, 0, 0.25))
        local = pose.inverse() @ points[i]
        out[i] = local[0], local[1], cp.norm(local), cp.interpolate(image, points[i, 0], points[i, 1])

    turns, shifts, points = Rotation.random(6, rng=0), RNG.normal(size=(6, 3)), RNG.uniform(0, 4, (6, 3))
    local = (turns * Rotation.from_rotvec([0, 0, 0.5])).inv().apply(points - shifts)
    for image in (RNG.normal(size=(20, 30)), RNG.normal(size=(5, 40))):
        cp.launch(kernel, 6, np.c_[shifts, turns.as_quat()], points, image, out := np.zeros((6, 4)), target=target)
        sampled = ndimage.map_coordinates(image, points.T[:2], order=1)
        np.testing.assert_allclose(out, np.c_[local[:, :2], np.linalg.norm(local, axis=1), sampled], rtol=1e-11)


def test_local_arrays_and_structs(target):
    def insert(best, value):
        k = len(best) - 1
        while k > 0 and best[k - 1] > value:
            best[k] = best[k - 1]
            k -= 1
        best[k] = value

    @cp.kernel
    def kernel(bodies, before, rows):
        i, best = cp.tid(), np.full(3, math.inf)
        for value in rows[i]:
            if value < best[-1]:
                insert(best, value)
        before[i] = bodies[i]
        body = bodies[i]
        body.position += body.mass * best
        bodies[i]["inner"].count = bodies["inner"]["count"][i] + 2**40

    dtype = [("mass", "f4"), ("position", "f8", 3), ("inner", [("flag", "?"), ("count", "i8")])]
    bodies, rows = np.array([(k, [k, 1, 2], (k % 2, k)) for k in range(5)], dtype), RNG.normal(size=(5, 20))
    cp.launch(kernel, 5, moved := bodies.copy(), before := np.zeros_like(bodies), rows, target=target)
    assert (before == bodies).all() and moved["inner"]["count"].tolist() == [2**40 + k for k in range(5)]
    np.testing.assert_allclose(moved["position"], bodies["position"] + bodies["mass"][:, None] * np.sort(rows)[:, :3])


def test_float16_has_numpys_bits(target):
    @cp.kernel
    def kernel(halves, widened, doubles, narrowed):
        i = cp.tid()
        widened[i], narrowed[i] = halves[i], doubles[i]

    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        ties = (halves.astype(float) + np.roll(halves, 1)) / 2
        doubles = np.r_[ties[:-3] * RNG.choice([1, 1 + 2.0**-40, 1 - 2.0**-40], 2**16 - 3), 65519.99, 65520, -1e300]
        cp.launch(kernel, 2**16, halves, widened := np.zeros(2**16), doubles, narrowed := halves.copy(), target=target)
        np.testing.assert_array_equal(widened, halves.astype(float))
        np.testing.assert_array_equal(narrowed, doubles.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_atomic_extremes(target, dtype):
    @cp.kernel
    def kernel(values, bins, low, high, sums):
        i = cp.tid()
        cp.atomic_min(low, bins[i], values[i])
        cp.atomic_max(high, bins[i], 1, values[i, 1])
        cp.atomic_add(sums, bins[i], values[i])

    values, bins = RNG.integers(-1000, 1000, (500, 2)).astype(dtype), RNG.integers(0, 4, 500)
    values[7, 1] = np.nan if dtype == np.float32 else 2**60
    found, expected = np.zeros((2, 3, 4, 2), dtype)
    cp.launch(kernel, 500, values, bins, *found, target=target)
    with np.errstate(invalid="ignore"):
        np.minimum.at(expected[0], bins, values), np.maximum.at(expected[1, :, 1], bins, values[:, 1])
    np.add.at(expected[2], bins, values)
    np.testing.assert_array_equal(found, expected)


def test_print_writes_pythons_lines_in_the_order_of_the_threads(target, capsys):
    def lines(i, x):
        print(i, 'a "%s" \\', x[i, 0] > 0, 2**62 + i, x[i])
        if i:
            print(f"{i:03d}: {x[i, 1]:.2f}", x[i, 1], sep="; ", end="!\n")

    @cp.kernel
    def kernel(x):
        lines(cp.tid(), x)

    x = RNG.normal(size=(3, 2))
    for i in range(3):
        lines(i, x)
    expected = capsys.readouterr().out
    for _ in range(2):
        cp.launch(kernel, 3, x, target=target)
        assert capsys.readouterr().out == expected


def test_random_numbers_are_numpys_philox(target):
    @cp.kernel
    def kernel(seed, out):
        i = cp.tid()
        rng = cp.random_stream(seed, i)
        for k in range(5):
            out[i, k] = rng.uniform(-1, 3)
        out[i, 5:] = rng.normal(2, 3), rng.integers(1, 7)

    cp.launch(kernel, 4000, 2**40 + 5, out := np.zeros((4000, 7)), target=target)
    for i in (0, 1, 3999):
        expected = np.random.Generator(np.random.Philox(key=[2**40 + 5, i])).uniform(-1, 3, 5)
        np.testing.assert_allclose(out[i, :5], expected, atol=1e-15)
    assert abs(out[:, 5].mean() - 2) < 0.15 and abs(out[:, 5].std() - 3) < 0.15
    assert (np.bincount(out[:, 6].astype(int))[1:] > 560).sum() == 6 and set(out[:, 6]) == set(range(1, 7))


@cp.kernel
def depth(volume, radius, table):
    """Of the water in a round tank, by Newton's method."""
    if volume <= 0:
        return volume
    h = radius
    for _ in range(12):
        step = (math.pi * h * h * (radius - h / 3) - volume) / (math.pi * h * (2 * radius - h))
        h -= step
        if abs(step) < 1e-13:
            break
    weights = np.zeros(3)
    weights[int(h) % 3] = 1
    return h + cp.dot(weights, table) * cp.norm(table)


def test_a_function_with_branches_and_loops_has_derivatives_in_a_model(target):
    volumes, table = np.array([-1.0, 3, 9, 20]), np.array([0.1, 0.2, 0.3])
    radius, unknown = cp.Symbol("radius", value=2.0), cp.Symbol("table", value=table)
    depths = cp.vmap(lambda volume: depth(volume, radius, unknown))(volumes)
    values, slopes = cp.function([], [depths, depths.grad(radius)], target=target)()

    def plain(radius):
        return np.array([depth.__wrapped__(volume, radius, table) for volume in volumes])

    def numbers(radius):
        return cp.evaluate(cp.stack([*plain(radius)]))

    np.testing.assert_allclose(values, numbers(2.0), rtol=1e-12)
    np.testing.assert_allclose(slopes, (numbers(2 + 1e-6) - numbers(2 - 1e-6)) / 2e-6, rtol=1e-6)


def test_a_while_loop_with_a_counter_has_derivatives():
    @cp.kernel
    def root(a):
        x, k = a, 0
        while k < 30:
            if abs(x * x - a) < 1e-14 * a:
                return x
            if x <= 0:
                break
            x, k = (x + a / x) / 2, k + 1
        return x

    y = root(a := cp.Symbol("a", value=9.0))
    assert cp.evaluate(cp.stack([y, y.grad(a), y.hessian(a)])) == pytest.approx([3, 1 / 6, -1 / 108])


def endless(x):
    while x > 1:  # here
        x = x / 2
    return x


def counted(x):
    for _ in range(int(x)):  # here
        x = x * x
    return x


def threaded(x):
    return x + cp.tid()  # here


def noisy(x):
    return x + cp.random_stream(0).random()  # here


@pytest.mark.parametrize("function", [endless, counted, threaded, noisy])
def test_what_has_no_derivative_is_refused_with_its_line(function):
    with pytest.raises(cp.ModelError) as caught:
        cp.kernel(function)(cp.Symbol("x"))
    assert (caught.value.file, caught.value.line) == (__file__, function.__code__.co_firstlineno + 1)


def test_inverse_roots_in_float32_hold_down_to_the_least_number(target):
    @cp.kernel
    def kernel(x, out):
        i = cp.tid()
        out[i] = 1 / np.sqrt(x[i]), 1 / np.sqrt(x[i] + 0.25)

    x = np.float32([0, 1e-30, 0.3, 7e37, np.inf, -0.25, -1] + [1e-42] * (target != "webgpu"))
    cp.launch(kernel, len(x), x, out := np.zeros((len(x), 2), np.float32), target=target)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(out, 1 / np.sqrt(np.stack([x, x + 0.25], 1)), rtol=3e-7)


def through_views(x, out):
    position, velocity = x[0, :3], x[0, 3:]
    velocity += 1
    position += 0.1 * velocity
    column = x.T[4]
    column *= 2
    x[1, ::-2][1:] = x[..., None][0, 1:3, 0]
    out[0] = position


def by_lists(x, out):
    order = [1, 0]
    out[:] = x[order][:, 1:4]
    out[0] = x[0][np.array([4, 0, 2])] + x[1, np.argmax(x[0])] * (x[0] > 2).any() + ((x[0] > 1) + (x[0] > 0))[3]


def across_branches(x, out):
    best, speed = x[0], np.zeros(6)
    for k in range(2):
        speed += x[k]
        speed = speed / 2
        if x[k, 0] > best[0]:
            best = x[k]
    if best[0] > 0:
        fresh = np.zeros_like(best)
        fresh[1] = 5
    else:
        fresh = np.ones(6)
    out[0], out[1] = best[:3] + speed[3:], (fresh if best[1] else x[0])[:3]


def in_integers(x, out):
    stamps = x[0].astype(int) + 1767225600123456789
    out[0] = np.diff(stamps)[0], stamps[:2] @ np.array([-3, 3]), np.max(stamps) - stamps.min()
    out[1, np.sum(x[0] > 3)] = np.linalg.norm(stamps) / 1e18


@pytest.mark.parametrize("function", [through_views, by_lists, across_branches, in_integers])
def test_views_and_integers_keep_numpys_meaning(function):
    found, expected = ([np.arange(12.0).reshape(2, 6), np.zeros((2, 3))] for _ in range(2))
    cp.launch(cp.kernel(function), 1, *found, target="numpy")
    function(*expected)
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-14)


def bump(v):
    v += 1


def in_a_helper(x):
    twice = 2 * x[0]
    bump(twice)


def in_a_reshape(x):
    bump(x[0].reshape(2, 3))


def in_a_later_trip(x):
    v, last = 2 * x[0], 3 * x[0]
    for _ in range(2):
        v += last
        last = v


@pytest.mark.parametrize("function", [in_a_helper, in_a_reshape, in_a_later_trip])
def test_a_change_in_place_that_would_be_lost_is_refused(function):
    with pytest.raises(cp.ModelError, match="would also change another array"):
        cp.launch(cp.kernel(function), 1, np.ones((2, 6)), target="numpy")


def test_a_models_loop_sees_its_counter_anywhere_in_the_test():
    @cp.kernel
    def root(x):
        y, k = x, 0
        while abs(y * y - x) > 1e-13 and k < 8:
            y, k = (y + x / y) / 2, k + 1
        return y

    x = cp.Symbol("x")
    assert cp.function([x], root(x).grad(x), target="numpy")(4.0) == pytest.approx(0.25)
