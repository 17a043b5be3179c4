"""COLMAP models, against pycolmap's own projection and bundle adjuster."""

import gzip
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from test_cli import run, summary

import caspar as cp
from benchmarks.colmap import adjusted, cost_of, scene
from caspar.cli.solve import solve
from caspar.formats.colmap.cameras import MODELS
from caspar.formats.colmap.priors import read_priors

pycolmap = pytest.importorskip("pycolmap")
SMALL = {"num_rigs": 2, "num_frames_per_rig": 4, "num_points3D": 60}
RIG = SMALL | {"num_cameras_per_rig": 2}
DISTORTION = [0.05, -0.02, 0.003, -0.002, 0.01, 0.02, -0.01, 0.005, 0.004, -0.003, 0.002, 0.006]
KNOWN = [name for name in MODELS if name in pycolmap.CameraModelId.__members__]


def camera(name):
    if name == "EQUIRECTANGULAR":
        return [1024, 768]
    model, distortion = MODELS[name], {"FOV": [0.9], "EUCM": [0.6, 1.1]}.get(name, DISTORTION)
    return [*[1280, 1250][: model.focals], 512, 384, *distortion[: model.coefficients]]


def saved(model, folder, form="text"):
    folder.mkdir(exist_ok=True)
    getattr(model, f"write_{form}")(str(folder))
    return folder


def make_exact(model):
    for image in model.images.values():
        for keypoint in image.points2D:
            if keypoint.has_point3D():
                keypoint.xy = image.project_point(model.point3D(keypoint.point3D_id).xyz)


def start_cost(folder):
    return cp.evaluate(cp.formats.read(folder).problem.objective)


def refined(folder, target="cpu", **options):
    model = cp.formats.read(folder, **options)
    result = model.problem.solve(target=target)
    assert result.success, result.message
    model.write(folder / "out", result)
    return pycolmap.Reconstruction(folder / "out"), result


@pytest.mark.parametrize("name", KNOWN)
def test_each_camera_model_reaches_pycolmaps_error(name, tmp_path):
    start = scene(**SMALL, camera_model_id=name, camera_params=camera(name))
    assert start_cost(saved(start, tmp_path, "binary")) == pytest.approx(cost_of(start), rel=1e-10)
    if MODELS[name].number <= 5:  # the others differ from these in their formula alone
        (ours, result), (theirs, _) = refined(tmp_path), adjusted(start)
        theirs.update_point_3d_errors()
        assert result.cost == pytest.approx(cost_of(ours), rel=1e-9)
        assert ours.compute_mean_reprojection_error() == pytest.approx(theirs.compute_mean_reprojection_error(), 1e-3)
        assert all((x.principal_point_x, x.principal_point_y) == (512, 384) for x in ours.cameras.values())


@pytest.mark.parametrize(("name", "distortion"), [*((name, 1) for name in KNOWN), ("FOV", 0)])
def test_projections_and_their_slopes_from_the_optical_axis_outwards(name, distortion):
    values = np.array(camera(name), float)
    values[4:] *= distortion
    points = np.array([[0, 0, 2], [1e-12, 0, 1], [1e-5, -1e-5, 1], [0.1, 0.07, 2], [0.1, 0.08, 2], [-3, 2, 2.5]])

    def theirs(x):
        return pycolmap.Camera(model=name, params=x[3:]).img_from_cam(points + x[:3])

    x = cp.Symbol("x", value=np.r_[0, 0, 0, values])
    ours = cp.vmap(lambda point: MODELS[name].error(x[3:], point + x[:3], np.array([500, 400])))(points)
    assert cp.evaluate(ours) + np.array([500, 400]) == pytest.approx(theirs(x.value), abs=1e-8)
    slopes = np.stack([theirs(x.value + h) - theirs(x.value - h) for h in 1e-6 * np.eye(len(x))], axis=-1) / 2e-6
    assert cp.evaluate(ours.grad(x)) == pytest.approx(slopes, rel=1e-6, abs=1e-4)


def test_cameras_of_the_rarer_models_adjust_together(tmp_path):
    names = [name for name in KNOWN if name in ("FOV", "DIVISION", "EUCM")]
    start = scene(**SMALL | {"num_rigs": len(names), "num_frames_per_rig": 2})
    for lens, name in zip(start.cameras.values(), names):
        lens.model, lens.params = name, camera(name)
    start.point3D(1).xyz = start.image(1).cam_from_world().inverse() * np.array([0, 0, 5.0])
    make_exact(start)
    for lens in start.cameras.values():
        lens.focal_length_x += 10
    ours, result = refined(saved(start, tmp_path, "binary"), "numpy", hold="points,distortion")
    assert result.initial_cost > 100 and cost_of(ours) < 1e-10


@pytest.mark.skipif("EQUIRECTANGULAR" not in KNOWN, reason="pycolmap is too old")
def test_a_panorama_sees_behind_it_across_its_seam_and_near_its_poles(tmp_path):
    start = scene(**SMALL, camera_model_id="EQUIRECTANGULAR", camera_params=[1024, 768])
    start.image(1).frame.rig_from_world = pycolmap.Rigid3d()
    for k, position in enumerate([[1e-4, 0.2, -0.5], [1e-4, 0.5, 1e-4], [0, 0.5, 0]], 1):
        start.point3D(k).xyz = position
    make_exact(start)
    start.point3D(1).xyz = [-1e-4, 0.2, -0.5]
    assert cost_of(start) > 1000**2 / 2
    with pytest.warns(cp.CasparWarning, match=" 1 observations"):  # the one on the pole itself
        ours, result = refined(saved(start, tmp_path, "binary"), "numpy")
    assert result.initial_cost < 0.01 and result.cost < 1e-10
    assert ours.compute_num_observations() == 479 and ours.camera(1).params.tolist() == [1024, 768]


def test_a_point_out_of_a_cameras_range_is_dropped(tmp_path):
    start = scene(**SMALL, camera_model_id="SIMPLE_DIVISION", camera_params=camera("SIMPLE_DIVISION"))
    start.point3D(1).xyz = start.image(1).cam_from_world().inverse() * np.array([1, 0, 0.1])
    with pytest.warns(cp.CasparWarning, match="out of its range"):
        assert np.isfinite(start_cost(saved(start, tmp_path)))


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


@pytest.mark.lowest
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
@pytest.mark.lowest
def test_priors_from_a_database(system, tmp_path):
    with pycolmap.Database.open(tmp_path / "database.db") as database:
        start = scene(database, **RIG, prior_position=True, prior_position_coordinate_system=system)
    model = cp.formats.read(saved(start, tmp_path), priors=tmp_path / "database.db")
    pull = cp.evaluate(model.problem.objective) - cost_of(start)
    assert 1e-4 < pull < 0.5  # the priors are true, and the start is centimetres off


def contents(folder):
    return {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()}, folder.stat().st_mtime_ns


@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize("system", ["CARTESIAN", "WGS84"])
@pytest.mark.parametrize("layout", ["4", "3.12", "3.10"])
@pytest.mark.lowest
def test_a_database_of_any_layout_is_read_whole_and_left_alone(layout, system, pending, tmp_path):
    (folder := tmp_path / "a b?#%41").mkdir()
    with pycolmap.Database.open(path := folder / "database.db") as database:
        start = scene(database, **SMALL, prior_position=True, prior_position_coordinate_system=system)
        priors = database.read_all_pose_priors()
    positions, covariance = [x.position for x in priors], np.array([[4.0, 1, 0], [1, 2, 0], [0, 0, 9]])
    if system == "WGS84":
        transform = pycolmap.GPSTransform(pycolmap.GPSTransformEllipsoid.WGS84)
        positions = transform.ellipsoid_to_enu(positions, *positions[0])
    (link := tmp_path / "link.db").symlink_to(path)
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("update pose_priors set position_covariance = ? where corr_data_id > 1", [covariance.tobytes()])
        if layout == "4":
            writer.execute("insert into pose_priors values (99, 1, 1, 1, ?, null, null, 1)", [bytes(24)])  # an IMU's
        else:
            columns = "position, coordinate_system" + ", position_covariance" * (layout == "3.12")
            writer.execute(f"create table old as select corr_data_id as image_id, {columns} from pose_priors")
            writer.executescript("drop table pose_priors; alter table old rename to pose_priors")
        if not pending:
            writer.close()
        assert (folder / "database.db-wal").exists() == pending
        before = contents(folder)
        found = read_priors(link, {x.name: k for k, x in start.images.items()}, 1e9)
        assert contents(folder) == before
    assert len(found) == len(priors) == 8
    for (image, position, spread), prior, expected in zip(found, priors, positions):
        assert image == prior.corr_data_id.id and position == pytest.approx(expected)
        assert np.array_equal(spread, covariance if image > 1 and layout != "3.10" else np.eye(3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("drop table images", "no COLMAP database"),
        ("drop table pose_priors", "no table pose_priors"),
        ("update pose_priors set position = zeroblob(12)", "not 3 numbers"),
        ("update pose_priors set position_covariance = zeroblob(72)", "not positive definite"),
        ("update pose_priors set coordinate_system = corr_data_id % 2", "some are not"),
        ("update pose_priors set coordinate_system = 7", "neither WGS84 nor Cartesian"),
    ],
)
def test_bad_databases_are_refused(change, message, tmp_path):
    with pycolmap.Database.open(path := tmp_path / "database.db") as database:
        start = scene(database, **SMALL, prior_position=True)
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute(change)
    with pytest.raises(cp.FormatError, match=message):
        cp.formats.read(saved(start, tmp_path), priors=path)


def parts_of(model):
    """What each name holds: of all, and first of id 1."""
    cameras = np.array([model.camera(k).params for k in sorted(model.cameras)])
    poses = np.array([model.image(k).frame.rig_from_world.matrix() for k in sorted(model.images)])
    rigs = np.array([x.matrix() for k in sorted(model.rigs) for x in model.rig(k).non_ref_sensors.values()])
    points = np.array([model.point3D(k).xyz for k in sorted(model.point3D_ids())])
    lenses = {"focal": cameras[:, 0], "distortion": cameras[:, 3], "intrinsics": cameras}
    places = {"rotations": poses[..., :3], "translations": poses[..., 3], "poses": poses}
    return lenses | places | {"rigs": rigs, "points": points}


@pytest.mark.parametrize("hold", ["rigs", "rigs:1", "rotations,focal", "translations", "poses:1", "points:1"])
def test_what_is_held_stays_though_priors_are_in_another_frame(hold, tmp_path):
    start = scene(**RIG)
    elsewhere = pycolmap.Sim3d(1.3, pycolmap.Rotation3d(np.array([0.1, 0.2, -0.1])), np.array([1.0, 2, 3]))
    lines = (f"{x.name} {' '.join(map(str, elsewhere * x.projection_center()))}\n" for x in start.images.values())
    (tmp_path / "gps.txt").write_text("".join(lines))
    model = cp.formats.read(saved(start, tmp_path, "binary"), hold=hold, priors=tmp_path / "gps.txt")
    result = model.problem.solve(target="numpy", max_iter=1)
    assert result.cost < result.initial_cost
    before, after = parts_of(start), parts_of(model.reconstruction(result))
    names, _, one = hold.partition(":")
    for name in names.split(","):
        assert abs(after[name] - before[name])[: 1 if one else None].max() < 1e-14


@pytest.mark.parametrize(("sizes", "hold"), [(SMALL, "rigs"), (RIG, "rotations")])
def test_a_model_is_scaled_onto_priors_if_no_length_is_held(sizes, hold, tmp_path):
    start = scene(**sizes)
    lines = (f"{x.name} {' '.join(map(str, 5e6 + 70 * x.projection_center()))}\n" for x in start.images.values())
    (tmp_path / "gps.txt").write_text("".join(lines))
    model = cp.formats.read(saved(start, tmp_path), hold=hold, priors=tmp_path / "gps.txt")
    assert cp.evaluate(model.problem.objective) == pytest.approx(cost_of(start))


def test_no_output_replaces_a_model_by_another_name(tmp_path):
    folder, links = saved(scene(**SMALL), tmp_path / "model"), tmp_path / "links"
    shutil.copytree(folder, links, copy_function=lambda file, link: Path(link).symlink_to(file))
    (tmp_path / "alias").symlink_to(folder)
    for file, output in ((folder, tmp_path / "alias"), (links, folder), (folder, tmp_path)):
        with pytest.raises(cp.CasparError, match="would replace"):
            solve(file, output=output, priors=tmp_path / "frames.txt")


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
        ("cameras", lambda text: text.replace("SIMPLE_RADIAL", "MEI"), "cameras.txt:4: .* MEI"),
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
