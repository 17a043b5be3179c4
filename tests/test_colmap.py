"""COLMAP models, against pycolmap's own projection and bundle adjuster."""

import gzip
import shutil

import numpy as np
import pytest
from test_cli import run, summary

import caspar as cp
from benchmarks.colmap import adjusted, cost_of, scene
from caspar.formats.colmap.cameras import MODELS

pycolmap = pytest.importorskip("pycolmap")
SMALL = {"num_rigs": 2, "num_frames_per_rig": 4, "num_points3D": 60}
RIG = SMALL | {"num_cameras_per_rig": 2}
DISTORTION = [0.05, -0.02, 0.003, -0.002, 0.01, 0.02, -0.01, 0.005]


def camera(name):
    model = MODELS[name]
    return [*[1280, 1250][: model.focals], 512, 384, *DISTORTION[: model.coefficients]]


def saved(model, folder, form="text"):
    folder.mkdir(exist_ok=True)
    getattr(model, f"write_{form}")(str(folder))
    return folder


def start_cost(folder):
    return cp.evaluate(cp.formats.read(folder).problem.objective)


def refined(folder, target="cpu", **options):
    model = cp.formats.read(folder, **options)
    result = model.problem.solve(target=target)
    assert result.success, result.message
    model.write(folder / "out", result)
    return pycolmap.Reconstruction(folder / "out"), result


@pytest.mark.parametrize("name", MODELS)
def test_each_camera_model_reaches_pycolmaps_error(name, tmp_path):
    start = scene(**SMALL, camera_model_id=name, camera_params=camera(name))
    assert start_cost(saved(start, tmp_path, "binary")) == pytest.approx(cost_of(start), rel=1e-10)
    if MODELS[name].number <= 5:  # the others differ from these in their formula alone
        (ours, result), (theirs, _) = refined(tmp_path), adjusted(start)
        theirs.update_point_3d_errors()
        assert result.cost == pytest.approx(cost_of(ours), rel=1e-9)
        assert ours.compute_mean_reprojection_error() == pytest.approx(theirs.compute_mean_reprojection_error(), 1e-3)
        assert all((x.principal_point_x, x.principal_point_y) == (512, 384) for x in ours.cameras.values())


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_rig_of_mixed_cameras_through_the_command_line(target, tmp_path):
    start = scene(**RIG)
    for other in (start.camera(2), start.camera(4)):
        other.model, other.params = pycolmap.CameraModelId.RADIAL, [1280, 512, 384, 0.05, 0]
    found = summary(run("solve", saved(start, tmp_path / "in"), "-o", tmp_path / "a/b", "--json", "--target", target))
    assert {x.stem for x in (tmp_path / "a/b").glob("*.txt")} == {"cameras", "images", "points3D", "rigs", "frames"}
    ours = pycolmap.Reconstruction(tmp_path / "a/b")
    assert found["cost"] == pytest.approx(cost_of(ours)) == pytest.approx(cost_of(adjusted(start)[0]), rel=1e-4)
    assert [x.num_points2D() for x in map(ours.image, start.images)] == [70] * 16


def test_rotations_alone_are_held(tmp_path):
    start = scene(**SMALL)
    ours, _ = refined(saved(start, tmp_path), hold=["rotations", "focal:1", "points:3,4"])
    for k, frame in start.frames.items():
        before, after = frame.rig_from_world, ours.frame(k).rig_from_world
        assert after.rotation.angle_to(before.rotation) < 1e-14 < abs(after.translation - before.translation).max()
    assert ours.camera(1).focal_length == 1280 != ours.camera(2).focal_length
    assert [np.array_equal(ours.point3D(k).xyz, start.point3D(k).xyz) for k in (3, 4, 5)] == [True, True, False]
    for wrong, message in (("rotation", "Did you mean 'rotations'"), ("poses:99", "no image 99"), ("poses:a", "ids")):
        with pytest.raises(cp.ModelError, match=message):
            cp.formats.read(tmp_path, hold=wrong)


def test_poses_alone_move_when_the_rest_is_held(tmp_path):
    start = scene(**SMALL)
    ours, result = refined(saved(start, tmp_path), hold="intrinsics,points", loss=cp.Cauchy(5.0))
    assert result.cost < result.initial_cost
    assert all(np.array_equal(ours.point3D(k).xyz, point.xyz) for k, point in start.points3D.items())


def test_priors_place_the_model_in_map_coordinates(tmp_path):
    start = scene(**SMALL)
    wanted = adjusted(start)[0]
    wanted.transform(pycolmap.Sim3d(7.0, pycolmap.Rotation3d(np.array([0.3, 1, -2])), np.array([5e5, 5e6, 30])))
    centres = {x.name: x.projection_center() for x in wanted.images.values()}
    (tmp_path / "gps.txt").write_text("".join(f"{name} {x} {y} {z} 0.1\r\n" for name, (x, y, z) in centres.items()))
    ours, _ = refined(saved(start, tmp_path), priors=tmp_path / "gps.txt")
    assert max(abs(x.projection_center() - centres[x.name]).max() for x in ours.images.values()) < 1e-2


@pytest.mark.parametrize("system", ["CARTESIAN", "WGS84"])
def test_priors_from_a_database(system, tmp_path):
    with pycolmap.Database.open(tmp_path / "database.db") as database:
        start = scene(database, **RIG, prior_position=True, prior_position_coordinate_system=system)
    model = cp.formats.read(saved(start, tmp_path), priors=tmp_path / "database.db")
    pull = cp.evaluate(model.problem.objective) - cost_of(start)
    assert 1e-4 < pull < 0.5  # the priors are true, and the start is centimetres off


def test_files_as_people_save_them(tmp_path):
    start = scene(**SMALL)
    start.image(1).name = "my  caf\u00e9 #1.png"
    clean, cost = saved(start, tmp_path / "clean", "binary"), pytest.approx(cost_of(start), rel=1e-12)
    start.image(1).name = "NAME"
    text = saved(start, tmp_path / "text")
    for file in list(text.iterdir()):
        changed = file.read_text().replace(" ", "\t").replace("\n", " \r\n").replace("\tNAME ", " a  b.png")
        file.with_suffix(".txt.gz").write_bytes(gzip.compress(changed.encode("utf-8-sig")))
        file.unlink()
    assert start_cost(clean) == cost and start_cost(text) == cost
    assert cp.formats.read(text)._model.image(1).name == "a  b.png"
    for name in ("rigs", "frames"):
        (clean / f"{name}.bin").unlink()
    assert start_cost(clean) == cost
    assert start_cost(saved(scene(**RIG), clean)) == cost  # binary wins


def test_a_point_behind_a_camera_is_dropped(tmp_path):
    start = scene(**SMALL)
    start.point3D(1).xyz = 1.2 * start.image(1).projection_center()
    behind = sum((x.cam_from_world() * start.point3D(1).xyz)[2] < 0 for x in start.images.values())
    with pytest.warns(cp.CasparWarning, match=f"{behind} observations"):
        model = cp.formats.read(saved(start, tmp_path))
    assert 0 < behind == model.dropped == start.compute_num_observations() - len(model.errors[0])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("cameras", lambda text: text.replace("SIMPLE_RADIAL", "FOV"), "cameras.txt:4: .* FOV"),
        ("cameras", lambda text: text.replace("0.05", "0,05"), "commas"),
        ("cameras", lambda text: text.replace("1280", "nan"), "not finite"),
        ("cameras", lambda text: text.replace("\n2 ", "\n9 "), "names camera 2"),
        ("cameras", lambda text: text.replace("\n2 ", "\n1 "), "camera 1 is repeated"),
        ("images", lambda text: "", "empty"),
        ("images", lambda text: text[:-300], "images.txt|points3D.txt"),
        ("points3D", lambda text: text[: text.rindex("\n", 0, -1)], "counts 60 points, but it has 59"),
        ("points3D", lambda text: text[:-3], "points3D.txt|track lacks it"),
        ("frames", lambda text: text.replace("CAMERA 1 1", "CAMERA 1 77"), "image 77"),
    ],
)
def test_bad_text_is_refused(name, change, message, tmp_path):
    file = saved(scene(**SMALL), tmp_path) / f"{name}.txt"
    file.write_text(change(file.read_text()))
    with pytest.raises(cp.FormatError, match=message):
        cp.formats.read(tmp_path)


def test_bad_binaries_and_folders_are_refused(tmp_path):
    folder = saved(scene(**RIG), tmp_path / "0", "binary")
    shutil.copytree(folder, tmp_path / "1")
    with pytest.raises(cp.FormatError, match=r"Name one of: .*0, .*1"):
        cp.formats.read(tmp_path)
    with pytest.raises(cp.FormatError, match="Name its folder"):
        cp.formats.read(folder / "cameras.bin")
    for file in folder.iterdir():
        whole = file.read_bytes()
        for damaged in (b"", whole[:-1], whole[: len(whole) // 2], whole + b"x", b"\xff" * 8 + whole[8:]):
            file.write_bytes(damaged)
            with pytest.raises(cp.FormatError, match=file.name):
                cp.formats.read(folder)
        file.write_bytes(whole)


def test_a_failed_write_leaves_the_earlier_model(tmp_path):
    import resource

    model = cp.formats.read(saved(scene(**SMALL), tmp_path))
    result, before = model.problem.solve(target="cpu"), {x: x.read_bytes() for x in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError):
            model.write(tmp_path, result)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before
