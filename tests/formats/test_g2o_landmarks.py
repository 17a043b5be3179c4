"""g2o's landmarks, priors and sensor offsets, against errors that are worked out from homogeneous matrices."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import caspar as cp

#: For each tag: its vertices (pose or landmark), the number of its offsets, and what it measures.
TAGS = {
    2: {
        "EDGE_SE2": ("pp", 0, "pose"),
        "EDGE_SE2_OFFSET": ("pp", 2, "pose"),
        "EDGE_SE2_XY": ("pl", 0, "point"),
        "EDGE_SE2_POINTXY_OFFSET": ("pl", 1, "point"),
        "EDGE_BEARING_SE2_XY": ("pl", 0, "bearing"),
        "EDGE_PRIOR_SE2": ("p", 0, "pose"),
        "EDGE_PRIOR_SE2_XY": ("p", 0, "point"),
        "EDGE_PRIOR_XY": ("l", 0, "point"),
    },
    3: {
        "EDGE_SE3:QUAT": ("pp", 0, "pose"),
        "EDGE_SE3_OFFSET": ("pp", 2, "pose"),
        "EDGE_SE3_TRACKXYZ": ("pl", 1, "point"),
        "EDGE_SE3_PRIOR": ("p", 1, "pose"),
        "EDGE_SE3_XYZ_PRIOR": ("p", 1, "point"),
        "EDGE_POINTXYZ_PRIOR": ("l", 0, "point"),
    },
}
POSES, LANDMARKS = [2, 4, 6, 8], [1, 5, 9]


def numbers(matrix):
    if len(matrix) == 3:
        return np.r_[matrix[:2, 2], np.arctan2(matrix[1, 0], matrix[0, 0])]
    return np.r_[matrix[:3, 3], Rotation.from_matrix(matrix[:3, :3]).as_quat(canonical=True)]


def line(*words):
    return " ".join(str(x) for word in words for x in np.ravel(word)) + "\n"


class World:
    """True poses, landmarks and offsets, and the records that measure them. `cost` adds up theirs at the truth."""

    def __init__(self, d, noise=0.0):
        self.d, self.noise, self.rng, self.cost = d, noise, np.random.default_rng(d), 0
        self.truth = {k: self.motion(3) for k in POSES + LANDMARKS}
        self.offsets = {7: self.motion(1), 2: self.motion(1), 0: np.eye(d + 1)}
        self.poses = np.array([numbers(self.truth[k]) for k in POSES])
        self.points = np.array([self.truth[k][:d, d] for k in LANDMARKS])
        self.head = "".join(line(f"PARAMS_SE{d}OFFSET", k, numbers(x)) for k, x in self.offsets.items())

    def motion(self, size):
        d, matrix = self.d, np.eye(self.d + 1)
        matrix[:d, :d] = Rotation.from_rotvec(size * self.rng.normal(size=3) * [d == 3, d == 3, 1]).as_matrix()[:d, :d]
        matrix[:d, d] = size * self.rng.normal(size=d)
        return matrix

    def vertices(self, point_tag=None):
        pose, point = ("VERTEX_SE2", "VERTEX_XY") if self.d == 2 else ("VERTEX_SE3:QUAT", "VERTEX_TRACKXYZ")
        lines = [line(pose, k, x) for k, x in zip(POSES, self.poses)]
        return "".join(lines + [line(point_tag or point, k, x) for k, x in zip(LANDMARKS, self.points)])

    def edges(
        self,
        tag,
    ):
        joins, count, measures = TAGS[self.d][tag]
        every = {"pp": [(2, 4), (6, 4), (6, 8), (8, 2)], "pl": [(i, j) for i in POSES for j in LANDMARKS]}
        every |= {"p": [(k,) for k in POSES], "l": [(k,) for k in LANDMARKS]}
        offsets, text = [0] if "XYZ_PRIOR" in tag and count else [7, 2][:count], ""
        for ids in every[joins]:
            frames = [self.truth[k] @ self.offsets[o] for k, o in zip(ids, [*offsets, 0, 0])]
            seen = np.linalg.solve(*frames) if frames[1:] else frames[0]
            if measures == "pose":
                z = seen @ self.motion(self.noise)
                z, error = numbers(z), numbers(np.linalg.solve(z, seen))[:6]
            else:
                true = seen[:-1, -1] if measures == "point" else np.arctan2(seen[1:2, 2], seen[0, 2])
                error = self.noise * self.rng.normal(size=len(true))
                z = true - error + 2 * np.pi * (measures == "bearing")
            root = 3 * np.eye(len(error)) + self.rng.uniform(-0.5, 0.5, (len(error), len(error)))
            self.cost += np.square(root @ error).sum() / 2
            text += line(tag, ids, offsets, z, (root.T @ root)[np.triu_indices(len(error))])
        return text


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "graph.g2o").write_text(text)
        return cp.formats.read(tmp_path / "graph.g2o", **options)

    return read


def held(model):
    return [*model.ids[model.poses.data.fixed.all(axis=1)], *model.landmark_ids[model.landmarks.fixed.all(axis=1)]]


@pytest.mark.parametrize("d", TAGS)
def test_each_tag_has_the_error_of_g2o(read, d):
    world, text, costs = World(d, noise=0.3), "", {}
    for tag in TAGS[d]:
        world.cost = 0
        text += world.edges(tag)
        costs[tag] = world.cost
    model = read(text + world.head + world.vertices(), weights="g2o", start="file")
    assert {tag: np.square(cp.evaluate(x)).sum() / 2 for tag, x in model.residuals.items()} == pytest.approx(costs)
    assert cp.evaluate(model.problem.objective) == pytest.approx(sum(costs.values()))


@pytest.mark.parametrize(
    ("d", "tags"),
    [
        (2, "EDGE_SE2_OFFSET EDGE_SE2_POINTXY_OFFSET EDGE_PRIOR_SE2"),
        (2, "EDGE_SE2 EDGE_BEARING_SE2_XY EDGE_PRIOR_SE2_XY"),
        (2, "EDGE_SE2 EDGE_BEARING_SE2_XY EDGE_PRIOR_XY"),
        (3, "EDGE_SE3_OFFSET EDGE_SE3_TRACKXYZ EDGE_SE3_PRIOR"),
        (3, "EDGE_SE3:QUAT EDGE_SE3_TRACKXYZ EDGE_SE3_XYZ_PRIOR"),
        (3, "EDGE_SE3:QUAT EDGE_SE3_TRACKXYZ EDGE_POINTXYZ_PRIOR"),
    ],
)
def test_exact_edges_start_at_the_truth_in_the_frame_of_their_priors(read, d, tags):
    world = World(d)
    model = read(world.head + "".join(map(world.edges, tags.split())))
    assert not held(model) and model.landmark_ids.tolist() == LANDMARKS
    assert np.allclose(cp.evaluate(model.poses.matrix()), [world.truth[k] for k in POSES], atol=1e-6)
    assert np.allclose(model.landmarks.value, world.points, atol=1e-6)


@pytest.mark.parametrize("d", TAGS)
def test_all_tags_are_solved_written_and_read_back(read, tmp_path, d):
    world = World(d, noise=0.02)
    rest = world.head + "".join(map(world.edges, TAGS[d]))
    given = "VERTEX_XYZ 5 0 0 0 # a tree\n" if d == 3 else "VERTEX_XY 5 0 0 # a tree\n"
    model = read(given + rest, weights="g2o")
    result = model.problem.solve(target="numpy")
    assert result.success and 0.5 * world.cost < result.cost < world.cost
    assert np.allclose(result[model.landmarks], world.points, atol=0.05)
    model.write(tmp_path / "out.g2o", result)
    text = (tmp_path / "out.g2o").read_text()
    assert text.endswith(line(*given.split()[:2], result[model.landmarks][1], "# a tree") + rest)
    again = read(text, weights="g2o")
    assert again.start == "file" and cp.evaluate(again.problem.objective) == pytest.approx(result.cost, rel=1e-12)
    pytest.importorskip("matplotlib")
    assert len(model.plot(result).axes[1].lines[-1].get_xdata()) == len(LANDMARKS)


def test_a_pose_is_held_only_where_nothing_else_places_its_component(read):
    world = World(2, noise=0.02)
    text = world.vertices() + world.edges("EDGE_SE2") + world.edges("EDGE_SE2_XY")
    assert held(read(text)) == [2]
    assert held(read(text + "EDGE_PRIOR_SE2 4 0 0 0 0 0 0 0 0 0\nVERTEX_XY 0 1 1\nEDGE_SE2_XY 3 7 1 1 1 0 1")) == [
        2,
        3,
        0,
    ]
    beacons = read(text + "FIX 5 9", start="chordal")
    assert held(beacons) == [5, 9] and np.array_equal(beacons.landmarks.value[1:], world.points[1:])
    assert np.allclose(beacons.poses.value, world.poses, atol=0.2)
    # A position or a heading fixes a part of the gauge. Any can be met at no cost, which a held pose would prevent.
    least = read(text).problem.solve(target="numpy").cost
    for prior in ("EDGE_PRIOR_SE2_XY 6 50 60 1 0 1", "EDGE_PRIOR_SE2 6 0 0 1 0 0 0 0 0 1"):
        result = read(text + prior).problem.solve(target="numpy")
        assert result.success and result.cost == pytest.approx(least)


@pytest.mark.parametrize("angles", [[0.5], [0, 0], [1.7, 1.4]])
def test_bearings_that_do_not_cross_start_along_a_ray(read, angles):
    bearings = "".join(line("EDGE_BEARING_SE2_XY", k, 5, angle, 1) for k, angle in enumerate(angles))
    model = read("EDGE_SE2 0 1 2 0 0 1 0 0 1 0 1\n" + bearings)
    errors = abs(cp.evaluate(model.residuals["EDGE_BEARING_SE2_XY"]))
    assert errors.min() < 1e-12 and errors.max() < np.pi / 2


def test_landmarks_that_no_edge_names_are_written_as_they_were(read, tmp_path):
    world = World(3, noise=0.02)
    model = read(world.vertices("VERTEX_XYZ") + world.edges("EDGE_SE3:QUAT"))
    model.write(tmp_path / "out.g2o", model.problem.solve(target="numpy", max_iter=0))
    assert (tmp_path / "out.g2o").read_text().splitlines()[4:7] == world.vertices("VERTEX_XYZ").splitlines()[4:]


def test_a_pose_and_a_landmark_may_share_an_id(read):
    model = read("VERTEX_SE2 0 1 0 0\nVERTEX_XY 0 3 4\nEDGE_SE2_XY 0 0 2 2 1 0 1", start="file")
    assert cp.evaluate(model.problem.objective) == 2


def test_the_lever_arm_of_a_position_prior_is_not_used(read):
    world = World(3)
    with pytest.warns(cp.CasparWarning, match="offset is not used"):
        model = read(world.head + world.vertices() + line("EDGE_SE3_XYZ_PRIOR 2 7", world.poses[0, :3], "1 0 0 1 0 1"))
    assert cp.evaluate(model.problem.objective) == 0
