"""`chordal_start`, against true poses and dense least squares."""

import numpy as np
import pytest

import caspar as cp

#: A loop with a chord, then a repeated edge, a reversed one, and one from a pose to itself.
FIRST, SECOND = np.array([[0, 1, 2, 3, 4, 1, 1, 2, 3], [1, 2, 3, 4, 0, 3, 2, 1, 3]])


def graph(group, first=FIRST, second=SECOND, noise=0.0):
    rng = np.random.default_rng(0)
    truth = group(cp.evaluate(group.exp(rng.normal(0, 2, (max(*first, *second) + 1, group.dof)))))
    error = group.exp(rng.normal(0, noise, (len(first), group.dof)))
    return truth, group(cp.evaluate(truth[first].inverse() @ truth[second] @ error))


def same(a, b, tolerance=1e-9):
    return np.allclose(cp.evaluate(a.matrix()), cp.evaluate(b.matrix()), rtol=0, atol=tolerance)


@pytest.mark.parametrize("group", [cp.SE2, cp.SE3, cp.SO2, cp.SO3])
def test_exact_measurements_give_the_truth_in_each_component(group):
    first, second = np.r_[FIRST, 7], np.r_[SECOND, 6]  # pose 5 is alone
    truth, measured = graph(group, first, second)
    start = cp.chordal_start(group, first, second, measured)
    assert isinstance(start, group) and same(start, truth[[0] * 5 + [5, 6, 6]].inverse() @ truth)


@pytest.mark.parametrize("group", [cp.SE2, cp.SE3])
def test_fixed_poses_keep_their_bits_and_place_the_others(group):
    truth, measured = graph(group)
    value, fixed = np.array(group.identity(7).value), np.isin(range(7), [2, 4])
    value[[2, 4, 6]] = truth.value[[2, 4, 0]]
    start = cp.chordal_start(group, FIRST, SECOND, measured.value, value=value, fixed=fixed)
    assert same(start[:5], truth) and np.array_equal(start.value[[2, 4, 5, 6]], value[[2, 4, 5, 6]])


def test_noisy_measurements_against_dense_least_squares_in_complex_numbers():
    z, w = graph(cp.SE2, noise=0.3)[1].value, np.random.default_rng(1).uniform(0.1, 10, (len(FIRST), 2))
    tails, heads = np.eye(5)[FIRST], np.eye(5)[SECOND]

    def fit(matrix, right, weights):
        scale = np.sqrt(weights) * (FIRST != SECOND)
        return np.linalg.lstsq(scale[:, None] * matrix[:, 1:], scale * right)[0]

    turning = heads - np.exp(1j * z[:, 2:]) * tails
    angles = np.r_[0, np.angle(fit(turning, -turning[:, 0], w[:, 1]))]
    assert np.allclose(cp.chordal_start(cp.SO2, FIRST, SECOND, z[:, 2], w[:, 1]).value[:, 0], angles, atol=1e-6)
    start = cp.chordal_start(cp.SE2, FIRST, SECOND, z, w[:, [0, 0, 1]])
    angles = start.value[:, 2]
    places = np.r_[0, fit(heads - tails, np.exp(1j * angles[FIRST]) * (z[:, 0] + 1j * z[:, 1]), w[:, 0])]
    assert np.allclose(start.value, np.c_[places.real, places.imag, angles], atol=1e-6)


def test_forms_of_weights_and_units():
    measured, w = graph(cp.SE3, noise=0.2)[1].value, np.arange(1.0, 10)
    expected = cp.chordal_start(cp.SE3, FIRST, SECOND, measured, w)
    for weights in (1e-30 * w, np.outer(w, np.ones(6)), w[:, None, None] * np.eye(6)):
        assert same(cp.chordal_start(cp.SE3, FIRST, SECOND, measured, weights), expected)
    unweighted = cp.chordal_start(cp.SE3, list(FIRST), list(SECOND), measured)
    assert same(cp.chordal_start(cp.SE3, FIRST, SECOND, measured, np.eye(6)[None]), unweighted)
    assert not same(unweighted, expected, 1e-3)
    unit = np.r_[[1e9] * 3, [1] * 4]
    scaled = cp.chordal_start(cp.SE3, FIRST, SECOND, measured * unit, np.outer(w, unit[:6] ** -2))
    assert np.allclose(scaled.value / unit, expected.value)


def test_information_is_in_the_frame_of_the_measurement():
    # After a quarter turn, the first edge knows only the world's y, and the second only its x. The third has no weight.
    measured, weights = [[9, 2, np.pi / 2], [1, 9, np.pi / 2], [5, 5, 0]], [[1, 0, 1], [0, 1, 1], [0, 0, 0]]
    start = cp.chordal_start(cp.SE2, [0, 0, 0], [1, 1, 1], measured, weights)
    assert start.value[1] == pytest.approx([1, 2, np.pi / 2], abs=1e-6)


def test_a_long_graph_whose_relaxation_underflows():
    n = 2000  # two edges a step, which disagree by 2 radians
    first, turns = np.arange(n).repeat(2), np.tile([1.01, -0.99], n)
    start = cp.chordal_start(cp.SO2, first, first + 1, turns)
    assert np.allclose(np.exp(1j * start.value[:, 0]), np.exp(0.01j * np.arange(n + 1)))


@pytest.mark.parametrize(("group", "closed"), [(cp.SE2, False), (cp.SE3, True)])
def test_a_long_chain_of_unequal_weights_stays_exact(group, closed):
    rng, n = np.random.default_rng(0), 2000
    first = np.arange(n - 1 + closed)
    second, places = (first + 1) % n, np.eye(group.dof)[0] * np.arange(n)[:, None]
    truth = group(cp.evaluate(group.exp(places) @ group.exp(rng.normal(0, 0.1, places.shape))))
    measured = cp.evaluate(truth[first].inverse() @ truth[second])
    start = cp.chordal_start(group, first, second, measured, 10 ** rng.uniform(0, 6, len(first)))
    assert same(start, truth[0].inverse() @ truth, 1e-7)


def test_no_edges_and_edges_that_cancel():
    assert cp.chordal_start(cp.SE3, [], [], []).shape == (0,)
    assert np.isfinite(cp.chordal_start(cp.SO3, [0, 0], [1, 1], [[0, 0, 0, 1], [0, 0, 1, 0]]).value).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": cp.Sim3}, "must be SE2, SE3, SO2 or SO3"),
        ({"first": [0]}, "for each of the 2 measurements"),
        ({"first": [0.0, 1.0]}, "integers"),
        ({"second": [1, -1]}, "negative.*row 1 of second"),
        ({"measured": np.zeros((2, 7))}, r"shape \(n, 3\)"),
        ({"measured": cp.SE3.identity(2)}, "must be of SE2"),
        ({"measured": [[0, 0, 0], [np.nan, 0, 0]]}, "not finite, in row 1 of measured"),
        ({"measured": [[1e308, 0, 0]] * 2}, "overflow"),
        ({"weights": [1, -1]}, "negative"),
        ({"weights": [1, np.inf]}, "not finite"),
        ({"weights": np.eye(3)}, "first axis of 1"),
        ({"weights": np.tri(3)[None]}, "not symmetric"),
        ({"weights": [np.eye(3), 2 - np.eye(3)]}, "indefinite, in row 1"),
        ({"value": np.zeros((2, 3))}, "names pose 2"),
        ({"fixed": [0]}, "a boolean for each of the 3"),
    ],
)
def test_refusals(change, message):
    arguments = {"group": cp.SE2, "first": [0, 1], "second": [1, 2], "measured": np.zeros((2, 3))}
    with pytest.raises(cp.ModelError, match=message):
        cp.chordal_start(**arguments | change)
