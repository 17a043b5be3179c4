"""COLMAP's sparse models (Schönberger and Frahm, 2016), through pycolmap.

An image is taken by one camera of a rig, at one frame: camera_from_world = sensor_from_rig @ rig_from_world, where a
rig's reference camera has no sensor_from_rig. In a model without rigs, each image is a frame of its own.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from caspar.api.problem import Problem
from caspar.api.result import Step
from caspar.compiler.lower.values import evaluate
from caspar.errors import FormatError, warn
from caspar.formats import figures
from caspar.formats.colmap.alignment import align
from caspar.formats.colmap.cameras import MODELS
from caspar.formats.colmap.fixed_parts import FixedParts
from caspar.formats.colmap.folder import NO_POINT, Folder, files_in
from caspar.formats.colmap.priors import Prior, read_priors
from caspar.model.expr import Expr
from caspar.model.geometry import SE3
from caspar.model.losses import least_squares
from caspar.model.symbols import Symbol
from caspar.model.vectorize import vmap
from caspar.outputs import FileName, folder_aside

REFERENCE = -1


class Colmap:
    """A sparse model: its `problem`, the unknowns in ascending order of their ids, and the `errors` (n, 2) by group.

    `intrinsics` has a symbol for each camera model. World coordinates are relative to `origin`.
    """

    def __init__(self, model: Any, folder: Folder, loss: Any, held: FixedParts, priors: Sequence[Prior]) -> None:
        self._model, self._form = model, folder.form
        self._images = [model.image(k) for k in sorted(model.images)]
        held.check(camera=model.cameras, image=model.images, rig=model.rigs, point=model.point3D_ids())
        self.origin = align(model, priors, held)
        self.dropped = self._drop_behind(folder)
        if not model.compute_num_observations():
            raise FormatError(folder.path, None, "the model has no observation of a point in front of a camera")
        self._add_unknowns(held)
        self.errors = self._reprojections(folder)
        costs = [least_squares(errors, loss) for errors in self.errors]
        costs += map(least_squares, self._prior_errors(priors))
        self.problem = Problem(sum(costs[1:], costs[0]))

    def __str__(self) -> str:
        model, dropped = self._model, f" ({self.dropped:,} behind a camera are dropped)" if self.dropped else ""
        counts = f"{model.num_cameras():,} cameras, {len(self._images):,} images, {len(self.point_ids):,} points"
        return f"{counts}, {sum(map(len, self.errors)):,} observations{dropped}"

    def _drop_behind(self, folder: Folder) -> int:
        """And any other that its camera cannot project. As in COLMAP, a point left with one observation goes too."""
        ids, positions, behind = *self._points(), []
        for image in self._images:
            points, pose = folder.keypoints[image.image_id][1], image.cam_from_world().matrix()
            seen = np.flatnonzero(points != NO_POINT)
            local = positions[np.searchsorted(ids, points[seen])] @ pose[:, :3].T + pose[:, 3]
            unseen = ~MODELS[image.camera.model_name].sees(local) | np.isnan(image.camera.img_from_cam(local)[:, 0])
            behind += [(image, k) for k in seen[unseen].tolist()]
        for image, k in behind:
            if image.point2D(k).has_point3D():
                self._model.delete_observation(image.image_id, k)
        self._behind = [(image.image_id, k) for image, k in behind]
        return len(behind)

    def _points(self) -> tuple[np.ndarray, np.ndarray]:
        ids = sorted(self._model.point3D_ids())
        return np.array(ids, np.int64), np.reshape([self._model.point3D(k).xyz for k in ids], (-1, 3))

    def _add_unknowns(self, held: FixedParts) -> None:
        model, images = self._model, self._images
        self.point_ids, positions = self._points()
        self.points = Symbol("points", value=positions, fixed=_if_any(held.mask(["points"], self.point_ids)))

        self.frame_ids, self._frame_of = np.unique([image.frame_id for image in images], return_inverse=True)
        fixed = np.zeros((len(self.frame_ids), 6), bool)
        by_image = held.mask(["translations"] * 3 + ["rotations"] * 3, [image.image_id for image in images])
        np.logical_or.at(fixed, self._frame_of, by_image)
        poses = [_stored(model.frame(k).rig_from_world) for k in self.frame_ids.tolist()]
        self.rig_from_world = SE3.symbol("rig_from_world", value=poses, fixed=_if_any(fixed))

        mounts = [None if image.is_ref_in_frame() else (image.frame.rig_id, image.camera_id) for image in images]
        rows = {mount: k for k, mount in enumerate(sorted(set(filter(None, mounts))))}
        self.sensor_ids, self._sensor_of = list(rows), np.array([rows[x] if x else REFERENCE for x in mounts])
        if rows:
            poses = [_stored(model.rig(rig).sensor_from_rig(model.camera(camera).sensor_id)) for rig, camera in rows]
            fixed = held.mask(["rigs"], [rig for rig, _ in rows])
            self.sensor_from_rig = SE3.symbol("sensor_from_rig", value=poses, fixed=_if_any(fixed))

        self.camera_ids, self.intrinsics = dict[str, list[int]](), dict[str, Symbol]()
        for number in sorted({image.camera_id for image in images}):
            self.camera_ids.setdefault(model.camera(number).model_name, []).append(number)
        for name, ids in self.camera_ids.items():
            values = [model.camera(k).params for k in ids]
            self.intrinsics[name] = Symbol(name.lower(), value=values, fixed=held.mask(MODELS[name].parts, ids))

    def _chains(self, images: np.ndarray, among: Any = True) -> Iterable[tuple[np.ndarray, list[SE3]]]:
        """The entries whose image is by a reference camera, then the others; each with its poses, from the world on."""
        for mounted in (False, True):
            if len(rows := np.flatnonzero(among & ((self._sensor_of[images] != REFERENCE) == mounted))):
                sensors = [self.sensor_from_rig[self._sensor_of[images[rows]]]] if mounted else []
                yield rows, [self.rig_from_world[self._frame_of[images[rows]]], *sensors]

    def _reprojections(self, folder: Folder) -> list[Expr]:
        keypoints = {image.image_id: folder.keypoints[image.image_id] for image in self._images}
        sizes = [len(points) for _, points in keypoints.values()]
        pixels, points = map(np.concatenate, zip(*keypoints.values()))
        starts = dict(zip(keypoints, np.cumsum(sizes) - sizes))
        points[[starts[image] + k for image, k in self._behind]] = NO_POINT
        seen = np.isin(points, self.point_ids)
        pixels, points = pixels[seen], np.searchsorted(self.point_ids, points[seen])
        images = np.arange(len(sizes)).repeat(sizes)[seen]
        cameras, errors = np.array([image.camera_id for image in self._images])[images], []
        for name, ids in self.camera_ids.items():

            def error(intrinsics: Expr, point: Expr, pixel: Expr, *poses: SE3, name: str = name) -> Expr:
                for pose in poses:
                    point = pose @ point
                return MODELS[name].error(intrinsics, point, pixel)

            for rows, poses in self._chains(images, np.isin(cameras, ids)):
                intrinsics = self.intrinsics[name][np.searchsorted(ids, cameras[rows])]
                errors.append(vmap(error)(intrinsics, self.points[points[rows]], pixels[rows], *poses))
        return errors

    def _prior_errors(self, priors: Sequence[Prior]) -> list[Expr]:
        """How far each camera is from its prior, in standard deviations."""

        def prior_error(position: Expr, weights: Expr, *poses: SE3) -> Expr:
            camera_from_world = poses[1] @ poses[0] if poses[1:] else poses[0]
            return weights @ (camera_from_world.inverse().translation - position)

        if not priors:
            return []
        row_of, (ids, positions, covariances) = {x.image_id: k for k, x in enumerate(self._images)}, zip(*priors)
        wanted, weights = np.array(positions) - self.origin, np.linalg.inv(np.linalg.cholesky(covariances))
        chains = self._chains(np.array([row_of[k] for k in ids]))
        return [vmap(prior_error)(wanted[rows], weights[rows], *poses) for rows, poses in chains]

    def reconstruction(self, result: Step) -> Any:
        """A new `pycolmap.Reconstruction`, with the result's values."""
        import pycolmap

        model, solved = pycolmap.Reconstruction(self._model), {x.name: x for x in self.problem.variables}

        def values(name: str) -> list[Any]:
            return solved[name].checked(result[name]).tolist() if name in solved else []

        def poses(name: str) -> Iterable[Any]:
            return (pycolmap.Rigid3d(pycolmap.Rotation3d(np.array(x[3:])), np.array(x[:3])) for x in values(name))

        for number, position in zip(self.point_ids.tolist(), values("points")):
            model.point3D(number).xyz = position
        for number, pose in zip(self.frame_ids.tolist(), poses("rig_from_world")):
            model.frame(number).rig_from_world = pose
        for (rig, camera), pose in zip(self.sensor_ids, poses("sensor_from_rig")):
            model.rig(rig).set_sensor_from_rig(model.camera(camera).sensor_id, pose)
        for name, ids in self.camera_ids.items():
            for number, parameters in zip(ids, values(name.lower())):
                model.camera(number).params = parameters
        model.update_point_3d_errors()
        if self.origin.any():
            model.transform(pycolmap.Sim3d(1.0, pycolmap.Rotation3d(), self.origin))
        return model

    def write(self, path: FileName, result: Step) -> None:
        """All five files, in the form that was read, and in the other too if the folder has a model in that."""
        model = self.reconstruction(result)
        with folder_aside(path) as aside:
            for form, write in ((".bin", model.write_binary), (".txt", model.write_text)):
                if form == self._form or files_in(Path(path), form):
                    write(str(aside))
                    _check_whole(aside, form, path)

    def plot(self, result: Step, path: FileName | None = None) -> Any:
        """The points, the rigs and the errors, before and after."""
        centres = vmap(lambda pose: pose.inverse().translation)(self.rig_from_world)
        views = (evaluate, result.__getitem__)
        errors = [np.vstack([value(errors) for errors in self.errors]) for value in views]
        return figures.scene([value(self.points) for value in views], [value(centres) for value in views], errors, path)


def _stored(pose: Any) -> np.ndarray:
    return np.concatenate([pose.translation, pose.rotation.quat])


def _if_any(mask: np.ndarray) -> np.ndarray | None:
    return mask if mask.any() else None


def _check_whole(aside: Path, form: str, path: FileName) -> None:
    """pycolmap says nothing when a write fails, as on a full disk. One more block then fails too."""
    for file in files_in(aside, form).values():
        try:
            with open(file, "ab") as end:
                end.write(bytes(4096))
            os.truncate(file, file.stat().st_size - 4096)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def read(
    path: FileName, _: Iterable[str], limit: float, loss: Any = None, hold: Any = (), priors: FileName | None = None
) -> Colmap:
    held = FixedParts(hold)
    if not find_spec("pycolmap"):
        raise FormatError(path, None, "a folder is read as a COLMAP model, which needs pycolmap: pip install pycolmap")
    import pycolmap

    folder, model = Folder(Path(path), limit), pycolmap.Reconstruction()
    with tempfile.TemporaryDirectory() as staged:
        for name, data in folder.binaries.items():
            Path(staged, f"{name}.bin").write_bytes(data)
        try:
            model.read_binary(staged)
        except (ValueError, IndexError, RuntimeError) as error:
            raise FormatError(path, None, f"pycolmap refuses this model: {error}") from None
    problem = Colmap(model, folder, loss, held, [] if priors is None else read_priors(priors, folder.image_ids, limit))
    if problem.dropped:
        cause = "are of a point behind the camera or out of its range"
        warn(f"{path}: {problem.dropped:,} observations {cause}, and are dropped")
    return problem
