"""Pose graphs in g2o's format: what is read, what is refused, and what is written."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import caspar as cp

VERTICES = ["VERTEX_SE2 0 0 0 0", "VERTEX_SE2 1 1.1 0 1.5", "VERTEX_SE2 2 1 0.9 3"]
EDGES = [
    "EDGE_SE2 0 1 1 0 1.6 9 1 0 8 2 7",
    "EDGE_SE2 1 2 1 0.1 1.5 9 1 0 8 2 7",
    "EDGE_SE2 2 0 1 1 3.1 4 0 0 4 0 4",
]
FLAT = "\n".join(VERTICES + EDGES) + "\n"
UNIT = " ".join(map(str, np.eye(6)[np.triu_indices(6)]))


def spatial(q="0.1 0.2 0.3 0.9", z="0 0 0.6 0.8"):
    return f"VERTEX_SE3:QUAT 0 0 0 0 0 0 0 1\nVERTEX_SE3:QUAT 1 1 2 3 {q}\nEDGE_SE3:QUAT 0 1 1 0 0 {z} {UNIT}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="graph.g2o", start="file", **options):
        (tmp_path / name).write_bytes(text.encode())
        return cp.formats.read(tmp_path / name, start=start, **options)

    return read


def cost(model):
    return cp.evaluate(model.problem.objective)


def held(model):
    return model.ids[model.poses.data.fixed.all(axis=1)].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + FLAT.replace("\n", " \r\n\r\n").replace(" ", "\t"),
        "# a map\n\n" + FLAT.replace("\n", " # seen\n"),
        "\n".join(EDGES[::-1] + VERTICES[::-1]),
        FLAT.replace("0.9 3\n", f"0.9 {3 + 4 * np.pi}\n").replace("1 0 1.6", f"1 0 {1.6 - 2 * np.pi}"),
        FLAT.replace("VERTEX_SE2 1", "ROBOTLASER1 0 -1.57 3.14 host 0.1\nVERTEX_SE2 1"),
    ],
)
def test_spellings_of_one_graph(read, text):
    assert cost(read(text, "graph.txt")) == pytest.approx(cost(read(FLAT)), rel=1e-12)


@pytest.mark.parametrize("weights", ["gtsam", "g2o"])
def test_quaternions_of_any_length_and_sign(read, weights):
    expected = cost(read(spatial(), weights=weights))
    assert cost(read(spatial("-0.2 -0.4 -0.6 -1.8", "0 0 3 4"), weights=weights)) == pytest.approx(expected)


def test_the_weights_of_g2o_itself(read):
    z = Rotation.from_quat([0, 0, 0.6, 0.8]).inv()
    shift, turn = z.apply([0, 2, 3]), (z * Rotation.from_quat([0.1, 0.2, 0.3, 0.9])).as_quat()[:3]
    assert cost(read(spatial(), weights="g2o")) == pytest.approx((shift @ shift + turn @ turn) / 2)


def test_repeated_edges_count_and_a_loss_applies_to_each(read):
    assert cost(read(FLAT + "\n".join(EDGES))) == pytest.approx(2 * cost(read(FLAT)))
    squares = (cp.evaluate(read(FLAT).errors) ** 2).sum(axis=1)
    assert cost(read(FLAT, loss=cp.Cauchy(1.0))) == pytest.approx(np.log1p(squares).sum() / 2)


def test_semidefinite_information(read):
    # The second is of rank one, and rounding has made it slightly indefinite.
    model = read(FLAT + "EDGE_SE2 0 2 1 1 3 5 0 0 5 0 0\nEDGE_SE2 0 2 1 1 3 0.333333 0.666667 0 1.33333 0 0")
    expected = [np.diag([5, 5, 0]), [[1 / 3, 2 / 3, 0], [2 / 3, 4 / 3, 0], [0, 0, 0]]]
    assert np.allclose(model.roots[3:].mT @ model.roots[3:], expected, atol=1e-5)
    assert model.problem.solve(target="numpy").success


def test_each_component_holds_a_pose(read):
    more = FLAT + "EDGE_SE2 9 7 1 0 0 1 0 0 1 0 1\nVERTEX_SE2 20 1 2 3\n"
    assert held(read(more)) == [0, 7, 20]
    assert held(read(more + "FIX 1 2\nFIX 9")) == [1, 2, 9, 20]


def test_missing_vertices_start_from_their_neighbours(read):
    chain = [f"EDGE_SE3:QUAT {k + k % 2} {k + 1 - k % 2} 1 2 {k} 0.1 0.2 {k} 1 {UNIT}" for k in range(20)]
    model = read("\n".join(["VERTEX_SE3:QUAT 7 1 2 3 0 0 0 1", *chain, f"EDGE_SE3:QUAT 0 20 0 0 0 0 0 0 1 {UNIT}"]))
    assert model.poses.value[7].tolist() == [1, 2, 3, 0, 0, 0, 1]
    assert abs(cp.evaluate(model.errors)[:-1]).max() < 1e-12  # the loop closure is no part of the tree


def test_the_start_of_lower_cost_is_taken(read, tmp_path, caplog):
    with caplog.at_level("INFO", "caspar"):
        model = read(FLAT + "FIX 1", start=None)
    assert model.start == "chordal" and "chordal" in str(model) and "taking the chordal start" in caplog.text
    assert cost(model) < cost(read(FLAT)) and model.poses.value[1].tolist() == [1.1, 0, 1.5]
    model.write(tmp_path / "out.g2o", model.problem.solve(target="numpy"))
    solved = (tmp_path / "out.g2o").read_text()
    assert [read(solved, start=start).start for start in ("auto", "chordal")] == ["file", "chordal"]
    assert read(EDGES[0] + "\n" + EDGES[1], start=None).start == "file"  # both are exact
    with pytest.raises(cp.ModelError, match="Did you mean 'chordal'"):
        read(FLAT, start="cordal")


def test_a_chordal_start_that_overflows_is_not_taken(read):
    huge = FLAT.replace("1 0 1.6", "1e200 0 1.6")
    assert read(huge, start=None).start == "file"
    with pytest.raises(cp.FormatError, match="overflows"):
        read(huge, start="chordal")


def test_a_poor_gyro_ends_at_the_minimum_next_to_the_truth(read):
    rng, sigma, lap, n = np.random.default_rng(1), np.array([0.05, 0.05, 0.25]), 60, 180
    steps = np.array([[1, 0, np.pi / 2 * (k % 15 == 0)] for k in range(1, n)])

    def text(steps, closures=()):
        edges = [*((k, k + 1, z) for k, z in enumerate(steps)), *closures]
        return "".join(f"EDGE_SE2 {i} {j} {x} {y} {a} 400 0 0 400 0 16\n" for i, j, (x, y, a) in edges)

    odometry = steps + sigma * rng.normal(size=steps.shape)
    model = read(text(odometry, [(k - lap, k, sigma * rng.normal(size=3)) for k in range(lap, n, 3)]), start=None)
    solver = model.problem.compile(target="cpu")
    best, drifted = (solver.solve(read(text(z)).poses.value.ravel()).cost for z in (steps, odometry))
    assert solver.solve().cost == pytest.approx(best) and drifted > 1.2 * best


def test_writing_changes_only_the_vertices(read, tmp_path):
    big = 2**64 - 1
    others = ["ROBOTLASER1 0 1 host", "# odometry", *EDGES, f"EDGE_SE2 2 {big} 1 0 0 1 0 0 1 0 1", "FIX 1"]
    model = read("\n".join([*VERTICES, *others]))
    result = model.problem.solve(target="numpy")
    model.write(tmp_path / "out.g2o", result)
    lines = (tmp_path / "out.g2o").read_text().splitlines()
    assert [int(line.split()[1]) for line in lines[:4]] == [big, 0, 1, 2] and lines[4:] == others
    assert np.array_equal(cp.formats.read(tmp_path / "out.g2o", start="file").poses.value, result[model.poses])
    assert result.success and result[model.poses[1]].tolist() == [1.1, 0, 1.5]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "empty"),
        ("\n".join(VERTICES), 3, "no edges"),
        (FLAT[:-5], 6, "needs 11 values, and this one has 9"),
        (FLAT + "VERTEX_SE2", 7, "needs 4 values"),
        (FLAT.replace("1.1", "nan"), 2, "not a finite number"),
        (FLAT.replace("1.1", "1,1"), 2, "decimal points"),
        (FLAT.replace("SE2 1 2", "SE2 1.5 2"), 5, "'1.5' is not an id"),
        (FLAT.replace("SE2 1 2", "SE2 -1 2"), 5, "'-1' is not an id"),
        (FLAT.replace("4 0 0 4 0 4", "4 5 0 4 0 4"), 6, "from 2 to 0 is indefinite"),
        (FLAT.replace("4 0 0 4 0 4", "1e9 0 0 1e9 0 -1e-3"), 6, "indefinite"),
        (FLAT + VERTICES[1], 7, "vertex 1 is repeated"),
        (FLAT + "FIX 0 5", 7, "FIX names 5"),
        (FLAT + spatial(), 7, "2-D and 3-D"),
        (spatial(q="0 0 0 0"), 2, "quaternion is zero"),
        (spatial(z="0 0 0 0"), 3, "quaternion is zero"),
        ("VERTEX2 0 0 0 0", 1, "VERTEX2 is TORO's"),
        (FLAT + "EDGE_SE2_XY_CALIB 0 5 6 1 1 1 0 1", 7, "'EDGE_SE2_XY_CALIB' is not supported"),
        (FLAT + "VERTEX_TRACKXYZ 5 0 0 0", 7, "2-D and 3-D"),
        (FLAT + "VERTEX_XY 1 0 0\nFIX 1", 8, "of a pose and of a landmark"),
        (spatial() + "VERTEX_XYZ 5 0 0 0\nVERTEX_TRACKXYZ 5 0 0 0", 5, "vertex 5 is repeated"),
        (FLAT + "EDGE_SE2_XY 0 2 1 1 1 0 1", 7, "needs a landmark, and vertex 2 is a pose"),
        (FLAT + "EDGE_PRIOR_SE2_XY 2 1 1 1 5 1", 7, "prior on 2 is indefinite"),
        (FLAT + "EDGE_SE2_POINTXY_OFFSET 0 5 3 1 1 1 0 1", 7, "offset 3, and no PARAMS_SE2OFFSET"),
        (FLAT + "PARAMS_SE2OFFSET 0 1 1 0\n" * 2, 8, "offset 0 is repeated"),
        (spatial() + "EDGE_SE3_TRACKXYZ 0 5 1 1 1 1 0 0 1 0 1", 4, "needs 12 values, and this one has 11"),
        ("PARAMS_SE3OFFSET 0 0 0 0 0 0 0 0\n" + spatial() + f"EDGE_SE3_PRIOR 0 0 0 0 0 0 0 0 1 {UNIT}", 1, "is zero"),
        ("EDGE_PRIOR_XY 0 1 1 1 0 1", 1, "no edges to a pose"),
    ],
)
def test_refusals(read, text, line, cause):
    with pytest.raises(cp.FormatError) as caught:
        read(text)
    assert caught.value.line == line and cause in caught.value.cause


@pytest.mark.parametrize(
    ("name", "initial", "final"),
    [
        ("intel", 276.9978978, 22.5021165),
        ("M3500", 1317356.273, 68.9574391),
        ("CSAIL", None, 20.2754417),
        ("kitti_00", None, 49.1610691),
        ("sphere2500", 1305657.712, 675.70096),
        ("parking-garage", 8363.601948, 0.6341924),
        ("MIT", None, 20.6034735),
        ("sphere_bignoise", None, 1494168.755),
    ],
)
def test_public_graphs_reach_the_costs_of_gtsam(data, name, initial, final):
    path = data / "g2o" / f"{name}.g2o.xz"
    assert initial is None or cost(cp.formats.read(path, start="file")) == pytest.approx(initial, rel=1e-9)
    result = cp.formats.read(path).problem.solve(target="cpu")
    assert result.success and result.cost == pytest.approx(final, rel=1e-6)
